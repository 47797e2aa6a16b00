import numpy as np
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, sample_log

RNG = np.random.default_rng(0)
ROWS = generate_rows(RNG, 300)
DEPTHS = np.where(ROWS.subject_id % 5 == 0, 0, RNG.integers(4, size=len(ROWS)))
LOG = ROWS.assign(
    tier=np.where(ROWS.subject_id % 5 == 0, np.nan, ROWS.subject_id * 0.37),
    ordered=np.where(DEPTHS > 0, RNG.random(len(ROWS)), np.nan),
    measured=np.where(DEPTHS > 1, RNG.random(len(ROWS)), np.nan),
    grade=np.where(DEPTHS > 2, RNG.choice(["low", "high"], len(ROWS)), None),
)


def test_nested_nulls_hold_in_either_decoding_order():
    sampled = sample_log(LOG)
    for x, y in (("tier", "ordered"), ("ordered", "measured"), ("measured", "grade")):
        assert sampled[x].isna().any() and sampled[y].notna().any()
        assert sampled[y][sampled[x].isna()].isna().all()


def test_hint_selects_the_rules():
    assert find_rules(LOG, null_rules=[("measured", "grade")]) == {"null_rules": [[["measured", "grade"]]]}
    with pytest.raises(InputError, match=rf"`null_rules` on grade, measured .* {(DEPTHS == 2).sum()} of"):
        find_rules(LOG, null_rules=[("grade", "measured")])
    with pytest.raises(InputError, match="missing is not a sampled column"):
        find_rules(LOG, null_rules=[("grade", "missing")])
