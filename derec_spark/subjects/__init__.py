"""Subject counts, holdout and fold assignment, subgroups, and the keys of synthetic subjects."""
