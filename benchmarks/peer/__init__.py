"""Compare `derec synthesize` with MOSTLY AI's TabularARGN on public data sets."""
