from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from derec_spark.synthesizers.baselines.macode.table_model import MacodeTableModel
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.errors import InputError

ROW_COUNT = 400


@pytest.fixture(scope="module")
def tables():
    """Return a complete table and a copy with missing cells.

    `coin_copy` equals `coin`, and both are independent of the other columns.
    """
    rng = np.random.default_rng(0)
    x, coin = rng.normal(size=ROW_COUNT), rng.choice(["heads", "tails"], ROW_COUNT)
    columns = {"x": x.round(3), "y": (2 * x + rng.normal(0, 0.2, ROW_COUNT)).round(3), "coin": coin, "coin_copy": coin}
    incomplete_columns = {name: pa.array(values, mask=rng.random(ROW_COUNT) < 0.3) for name, values in columns.items()}
    return pa.table(columns), pa.table(incomplete_columns)


@pytest.fixture(scope="module")
def model(tables):
    return MacodeTableModel.from_bytes(MacodeTableModel.fit(tables[1], TrainingOptions(steps=200)).to_bytes())


def test_model_fitted_on_incomplete_rows_samples_complete_rows(model, tables):
    synthetic = model.sample(1000, SamplingOptions())
    assert synthetic.schema == tables[1].schema
    frame = synthetic.to_pandas()
    assert frame.notna().all(axis=None)
    assert frame.x.corr(frame.y) > 0.9
    assert frame.x.std() == pytest.approx(1, abs=0.15)


def test_higher_temperature_reduces_correlation(model):
    frames = [model.sample(1000, SamplingOptions(temperature=temperature)).to_pandas() for temperature in (1, 3, 10)]
    correlations = [frame.x.corr(frame.y) for frame in frames]
    assert correlations[0] > correlations[1] > correlations[2]


def test_imputed_cells_depend_on_observed_and_imputed_cells(model, tables):
    complete, incomplete = (table.to_pandas() for table in tables)
    imputed = model.impute(tables[1], SamplingOptions()).to_pandas()
    assert imputed.notna().all(axis=None)
    assert imputed.where(incomplete.notna()).equals(incomplete)
    assert (imputed.y - complete.y)[incomplete.y.isna() & incomplete.x.notna()].std() < 0.35 * complete.y.std()
    both_missing = imputed[incomplete.coin.isna() & incomplete.coin_copy.isna()]
    assert (both_missing.coin == both_missing.coin_copy).mean() > 0.9
    assert 0.2 < (both_missing.coin == "heads").mean() < 0.8


def test_impute_preserves_rare_observed_cells_and_treats_nan_as_missing():
    columns = {
        "big": pa.array([2**53 + 1, None, *[5] * 28]),
        "ratio": pa.array([np.nan, 1e30, *[0.5, 1.5] * 14], pa.float32()),
        "day": pa.array([None, date(1, 1, 1), *[date(2024, 2, 29)] * 28]),
        "category": pa.array(["only here", None, *["common"] * 28]),
        "empty": pa.nulls(30, pa.int32()),
    }
    table = pa.table(columns)
    imputed = MacodeTableModel.fit(table, TrainingOptions(steps=2)).impute(table, SamplingOptions())
    assert imputed.schema == table.schema
    assert imputed[2:] == table[2:]
    first, second = imputed[:2].to_pylist()
    assert first.pop("ratio") in (0.5, 1.5)
    assert first == {"big": 2**53 + 1, "day": date(2024, 2, 29), "category": "only here", "empty": None}
    assert second == table[1:2].to_pylist()[0] | {"big": 5, "category": "common"}


def test_fit_rejects_too_few_rows():
    with pytest.raises(InputError, match="19 rows"):
        MacodeTableModel.fit(pa.table({"x": range(19)}), TrainingOptions())
