import numpy as np
import pandas as pd
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, sample_log


def generate_cells(value_count, max_row_count):
    """Return rows in which `cell` is unique within a subject."""
    rng = np.random.default_rng(0)
    rows = generate_rows(rng, max_row_count=max_row_count)
    cells = [rng.choice(value_count, count, replace=False) for count in rows.groupby("subject_id").size()]
    return rows.assign(cell=np.concatenate(cells), noise=rng.integers(3, size=len(rows)))


def test_subject_can_use_every_combination_once():
    log = generate_cells(12, 12)
    log = log.assign(course=(log.cell // 3).map("course {}".format), term=log.cell % 3).drop(columns="cell")
    assert find_rules(log) == {"unique": [[["course", "term"]]]}
    sampled = sample_log(log)
    assert sampled.groupby("subject_id").size().max() == 12
    assert not sampled.duplicated(["subject_id", "course", "term"]).any()


def test_binned_number_is_unique():
    assert not sample_log(generate_cells(900, 30), time="").duplicated(["subject_id", "cell"]).any()


def test_item_is_unique_within_a_basket():
    log = generate_cells(16, 14)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(log.subject_id * 7919 + log.cell // 8 * 10**5, "s")
    log = log.assign(at=times, item=(log.cell % 8).map("item {}".format)).drop(columns="cell")
    assert not sample_log(log).duplicated(["subject_id", "at", "item"]).any()


def test_declared_triple_is_unique():
    log = generate_cells(8, 8)
    log = log.assign(x=log.cell % 2, y=log.cell // 2 % 2, z=log.cell // 4).drop(columns="cell")
    assert not sample_log(log, unique=[["x", "y", "z"]]).duplicated(["subject_id", "x", "y", "z"]).any()
    repeat_count = log.duplicated(["subject_id", "x", "y"]).sum()
    with pytest.raises(InputError, match=rf"`unique` on x, y .* {repeat_count} of \d+ tested rows"):
        find_rules(log, unique=[["x", "y"]])
