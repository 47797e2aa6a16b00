"""MaCoDE's utility measures: trains models on a synthetic table and evaluates them on real rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from simpro_spark.errors import InputError

MAX_CATEGORIES = 50
MIN_ROWS = 5


@dataclass(frozen=True)
class MachineLearningUtility:
    smape: float
    """The mean |y - y'| / (|y| + |y'|) of random forests that predict each continuous column from the others."""
    f1: float
    """The micro-averaged F1 (equal to accuracy) on the target, averaged over five classifiers."""
    auc: float
    """The random forest's one-vs-rest AUC on the target. Unlike F1, it is sensitive to rare classes."""
    feature_selection: float
    """Spearman correlation between the forest's importances on real and on synthetic rows."""


def machine_learning_utility(
    real: pd.DataFrame, synthetic: pd.DataFrame, test: pd.DataFrame, *, target: str, trees: int = 100, seed: int = 0
) -> MachineLearningUtility:
    """Train models on `synthetic` and score them on `test`, which holds real rows that are not in `real`.

    `real` is the synthesizer's training data, and `trees` is the size of each random forest. Numeric columns are
    continuous; `target` and all other columns are categorical. An undefined measure is NaN.
    """
    _validate_tables(target, real=real, synthetic=synthetic, test=test)
    real, synthetic, test = map(_normalize_numeric_columns, (real, synthetic, test))
    continuous = [name for name in real.select_dtypes("number") if name != target and real[name].notna().any()]
    feature_encoder = _FeatureEncoder(real, continuous)
    smape_scores = [_compute_smape(feature_encoder, synthetic, test, name, trees, seed) for name in continuous]

    x, y = feature_encoder.encode_without(target, synthetic), _convert_to_categories(synthetic[target])
    test_x, test_y = feature_encoder.encode_without(target, test), _convert_to_categories(test[target])
    forest = RandomForestClassifier(trees, random_state=seed).fit(x, y)
    other_classifiers = [
        LogisticRegression(max_iter=1000),
        GaussianNB(),
        KNeighborsClassifier(),
        DecisionTreeClassifier(random_state=seed),
    ]
    # With a single class, all classifiers predict that class, so only the forest is scored.
    classifiers = [forest, *(model.fit(x, y) for model in other_classifiers if len(forest.classes_) > 1)]
    real_forest = RandomForestClassifier(trees, random_state=seed)
    real_forest.fit(feature_encoder.encode_without(target, real), _convert_to_categories(real[target]))
    return MachineLearningUtility(
        smape=_compute_mean(smape_scores),
        f1=_compute_mean([model.score(test_x, test_y) for model in classifiers]),
        auc=_compute_auc(forest, test_x, test_y),
        feature_selection=_compute_rank_correlation(real_forest.feature_importances_, forest.feature_importances_),
    )


class _FeatureEncoder:
    """Standardizes numbers by the real data, imputes nulls with the mean, and one-hot encodes categories."""

    def __init__(self, real: pd.DataFrame, continuous: list[str]) -> None:
        numbers = real[continuous].astype(float)
        self._means, self._standard_deviations = numbers.mean(), numbers.std(ddof=0).replace(0, 1)
        self._encoders = {
            name: OneHotEncoder(
                handle_unknown="infrequent_if_exist", max_categories=MAX_CATEGORIES, sparse_output=False
            ).fit(_convert_to_categories(real[name])[:, None])
            for name in real
            if name not in continuous
        }

    def encode_without(self, column: str, table: pd.DataFrame) -> np.ndarray:
        numbers = (table[self._means.index].astype(float) - self._means) / self._standard_deviations
        categories = [
            encoder.transform(_convert_to_categories(table[name])[:, None])
            for name, encoder in self._encoders.items()
            if name != column
        ]
        return np.hstack([numbers.drop(columns=column, errors="ignore").fillna(0).to_numpy(), *categories])


def _normalize_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with decimals (objects in pandas) as floats, and infinities, which the models reject, as NaN."""
    decimal_columns = [name for name in table if pd.api.types.infer_dtype(table[name]) == "decimal"]
    table = table.astype(dict.fromkeys(decimal_columns, float))
    return table.replace({name: [np.inf, -np.inf] for name in table.select_dtypes("float")}, np.nan)


def _compute_smape(
    feature_encoder: _FeatureEncoder,
    synthetic: pd.DataFrame,
    test: pd.DataFrame,
    column: str,
    tree_count: int,
    seed: int,
) -> float:
    synthetic, test = synthetic.dropna(subset=column), test.dropna(subset=column)
    if synthetic.empty or test.empty:
        return np.nan
    forest = RandomForestRegressor(tree_count, random_state=seed)
    forest.fit(feature_encoder.encode_without(column, synthetic), synthetic[column].astype(float))
    actual, predicted = test[column].to_numpy(float), forest.predict(feature_encoder.encode_without(column, test))
    return float(
        np.mean(np.abs(actual - predicted) / np.maximum(np.abs(actual) + np.abs(predicted), np.finfo(float).tiny))
    )


def _compute_auc(forest: RandomForestClassifier, x: np.ndarray, y: np.ndarray) -> float:
    classes = np.unique(y)
    probabilities = pd.DataFrame(forest.predict_proba(x), columns=forest.classes_).reindex(
        columns=classes, fill_value=0
    )
    return _compute_mean([roc_auc_score(y == label, probabilities[label]) for label in classes if len(classes) > 1])


def _compute_rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(spearmanr(a, b).statistic) if np.ptp(a) and np.ptp(b) else np.nan


def _convert_to_categories(column: pd.Series) -> np.ndarray:
    """Return `column` as strings, with 1 and 1.0 as the same category."""
    return column.convert_dtypes().astype(str).to_numpy(str)


def _compute_mean(values: list[float]) -> float:
    return float(pd.Series(values, dtype=float).mean())


def _validate_tables(target: str, **tables: pd.DataFrame) -> None:
    columns = list(tables["real"].columns)
    if target not in columns or len(columns) < 2:
        raise InputError(f"The target {target!r} must be one of two or more columns. The real table has {columns}.")
    for name, table in tables.items():
        if missing_columns := [column for column in columns if column not in table]:
            raise InputError(
                f"The {name} table lacks the columns {missing_columns}. Pass three tables with the same columns."
            )
        if len(table) < MIN_ROWS:
            raise InputError(f"The {name} table has {len(table)} rows. Pass at least {MIN_ROWS}.")
