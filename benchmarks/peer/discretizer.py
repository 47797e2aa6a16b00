"""Map a column's values to a few levels that are fitted on training data."""

import numpy as np
import pandas as pd

VALUE_LEVEL_COUNT = 10
OTHER_LEVEL = VALUE_LEVEL_COUNT
NULL_LEVEL = OTHER_LEVEL + 1
LEVEL_COUNT = NULL_LEVEL + 1

NUMERIC_TYPES = {"integer", "floating", "mixed-integer-float", "decimal"}
TEMPORAL_TYPES = {"date", "datetime", "datetime64"}


class QuantileDiscretizer:
    """One level for each decile of a numeric or temporal column. A value that does not parse is null."""

    def __init__(self, train_values: pd.Series, is_temporal: bool) -> None:
        self.is_temporal = is_temporal
        probabilities = np.arange(1, VALUE_LEVEL_COUNT) / VALUE_LEVEL_COUNT
        self.bin_edges = np.unique(np.quantile(self.convert_to_float(train_values), probabilities, method="lower"))

    def convert_to_float(self, values: pd.Series) -> np.ndarray:
        if self.is_temporal:
            timestamps = pd.to_datetime(values, errors="coerce", utc=True)
            values = (timestamps - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(seconds=1)
        return pd.to_numeric(values, errors="coerce").to_numpy(dtype=float, na_value=np.nan)

    def get_levels(self, values: pd.Series) -> np.ndarray:
        numbers = self.convert_to_float(values)
        return np.where(np.isnan(numbers), NULL_LEVEL, np.digitize(numbers, self.bin_edges, right=True))

    def count_out_of_domain(self, values: pd.Series, real_values: pd.Series) -> int:
        """Count the non-null `values` outside the range of `real_values`."""
        numbers, real_numbers = pd.Series(self.convert_to_float(values.dropna())), self.convert_to_float(real_values)
        return int((~numbers.between(np.nanmin(real_numbers), np.nanmax(real_numbers))).sum())


class CategoryDiscretizer:
    """One level for each of the most frequent categories, and OTHER_LEVEL for the rest. Compares values as text."""

    def __init__(self, train_values: pd.Series) -> None:
        self.categories = train_values.astype(str).value_counts().head(VALUE_LEVEL_COUNT).index

    def get_levels(self, values: pd.Series) -> np.ndarray:
        indices = self.categories.get_indexer(values.astype(str))
        return np.select([values.isna().to_numpy(), indices < 0], [NULL_LEVEL, OTHER_LEVEL], indices)

    def count_out_of_domain(self, values: pd.Series, real_values: pd.Series) -> int:
        """Count the non-null `values` that are not among `real_values`."""
        return int((~values.dropna().astype(str).isin(real_values.dropna().astype(str).unique())).sum())


type ColumnDiscretizer = QuantileDiscretizer | CategoryDiscretizer


def fit_discretizer(train_column: pd.Series) -> ColumnDiscretizer:
    values = train_column.dropna()
    value_type = pd.api.types.infer_dtype(values)
    if len(values) and value_type in NUMERIC_TYPES | TEMPORAL_TYPES:
        return QuantileDiscretizer(values, is_temporal=value_type in TEMPORAL_TYPES)
    return CategoryDiscretizer(values)
