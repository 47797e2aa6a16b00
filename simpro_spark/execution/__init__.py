"""Runs audit jobs in memory or on Spark."""
