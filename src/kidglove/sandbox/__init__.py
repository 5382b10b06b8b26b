"""The classes that `kidglove` exports."""
