"""Table readers and writers, and file system access."""
