"""Spark session setup, device allocation, and the training and sampling tasks that run on executors."""
