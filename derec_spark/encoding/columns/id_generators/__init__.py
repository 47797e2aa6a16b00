"""Generators of synthetic identifiers."""
