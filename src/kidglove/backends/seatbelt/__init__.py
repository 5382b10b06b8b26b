"""The `seatbelt` back end, for macOS. Unverified: it has never been run on a Mac, so it tests itself on first use."""
