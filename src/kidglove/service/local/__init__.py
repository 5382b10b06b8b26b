"""The Runner whose sandboxes are on this machine."""
