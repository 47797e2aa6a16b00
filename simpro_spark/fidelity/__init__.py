"""SIMPRO: compares the real and synthetic distribution of each column, conditional on each other column."""
