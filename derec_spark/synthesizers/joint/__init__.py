"""The default synthesizer: one small autoregressive network per table, which samples each row cell by cell."""
