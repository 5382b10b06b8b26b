"""Host folders that a sandbox sees: what in them is secret or gets executed, and keeping that masked or locked."""
