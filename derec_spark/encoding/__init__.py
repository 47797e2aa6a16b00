"""Encodes columns as protected integer sub-columns and decodes them, for all synthesizers and without Spark.

A *column encoder* (columns/) converts one typed column to one or more components, each numeric or categorical. A
*sub-column* (sub_columns.py) represents a component as *quantized values*: integers in a float64 array, with NaN for
null. It groups the releasable quantized values into *levels*, the categories or bins that a model can output.

A value is *common* if at least MIN_SUBJECTS distinct subjects have it, and *rare* otherwise. Throughout the package,
`subject_indices` is the subject index of each row, and `codes` is each row's index into the distinct values.
"""
