"""Detect, Recreate and Connect: normalizes logs into parent and child tables, and denormalizes them again."""
