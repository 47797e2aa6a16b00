"""Imputes and synthesizes a single DataFrame with MaCoDE. Each row is treated as one subject."""
