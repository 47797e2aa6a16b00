"""Removes the columns that formulas determine before training, and computes them after sampling."""
