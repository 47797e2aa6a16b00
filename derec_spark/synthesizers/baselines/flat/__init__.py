"""Single-table synthesizers, trained on a sample of the join of all logs."""
