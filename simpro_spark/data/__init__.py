"""The audit's data structures."""
