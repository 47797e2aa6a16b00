"""Infers the constraints that a table's rows satisfy. This package does not import torch."""
