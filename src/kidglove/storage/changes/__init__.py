"""Review mode on the host: keeping, showing, applying and undoing what a sandbox wrote to an overlay."""
