"""Writing a command's result to a directory or a catalog schema."""
