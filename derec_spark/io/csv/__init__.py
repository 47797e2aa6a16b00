"""CSV parsing, type inference and cell escaping."""
