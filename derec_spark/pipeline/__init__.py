"""The workflows that combine input validation, training, sampling and the audit."""
