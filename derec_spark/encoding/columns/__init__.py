"""Column encoders convert one typed column to numeric or categorical components, and back.

`selection.fit_column_encoder` selects and fits the encoder of a column.
"""
