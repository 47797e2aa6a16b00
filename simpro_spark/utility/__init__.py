"""Measures how useful a hand-back is for prediction."""
