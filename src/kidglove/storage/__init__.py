"""What sandboxes leave on disk: layers and snapshots, images, and pending changes."""
