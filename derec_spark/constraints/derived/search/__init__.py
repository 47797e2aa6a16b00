"""Proposes candidate formulas for each column from a few rows. `discovery` verifies them on all rows."""
