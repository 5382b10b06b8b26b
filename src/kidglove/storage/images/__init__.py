"""Root filesystems for sandboxes: fetching, checking, storing and finding them."""
