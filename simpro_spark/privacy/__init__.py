"""The privacy gate: detects whether synthetic data leaks training subjects."""
