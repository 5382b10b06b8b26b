"""Folders in overlayfs form, and the store of snapshots that is made of them."""
