"""Taking back the steps that sandboxes made in live folders, and telling a person of them."""
