from dataclasses import fields

import pytest

from derec_spark.config.commands import DetectSettings, RunSettings
from derec_spark.config.hints import Hints
from derec_spark.config.sections import RELATIONAL_HINTS, LogHints
from simpro_spark.errors import InputError

HINTS = {
    "entity": "c0",
    "references": {"c1": "b.key"},
    "derived": {"c2": "x + y"},
    "dependencies": {"c3": ["c4", "c5"]},
    "unique": [["c6", "c7"]],
    "null_rules": [["c8", "c9"]],
    "period": "1 month",
    "state_columns": ["c10"],
    "intervals": [["c11", "c12"]],
    "calendar_columns": ["c13"],
    "formulas": {"c14": "x * y"},
    "checks": ["x < y"],
}


def test_log_hints_accept_every_model_hint_and_list_their_columns():
    assert {field.name for field in fields(Hints)} < LogHints.model_fields.keys()
    assert HINTS.keys() == set(RELATIONAL_HINTS)
    hints = LogHints.parse(HINTS)
    assert sorted(hints.referenced_columns) == sorted(f"c{i}" for i in range(15))
    assert hints.to_model_hints().dependencies == {"c3": ("c4", "c5")}


@pytest.mark.parametrize("key", HINTS)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"method": "paper"}, "--method paper"), ({"synthesizers": ["joint", "macode"]}, "synthesizer macode")],
)
def test_relational_hint_requires_joint_and_safe_unless_it_is_empty(key, settings, reason):
    with pytest.raises(InputError, match=f"`{key}` of log a cannot be honored .*{reason}"):
        RunSettings.parse({"hints": {"a": {key: HINTS[key]}}, **settings})
    assert not getattr(RunSettings.parse({"hints": {"a": {key: type(HINTS[key])()}}, **settings}).hints["a"], key)


def test_lookups_require_joint_only_as_the_released_synthesizer():
    hints = {"a": {"lookups": {"x": "y"}}}
    assert RunSettings.parse({"hints": hints, "synthesizers": ["joint", "macode"]}).hints["a"].lookups == {"x": "y"}
    with pytest.raises(InputError, match="`lookups` of log a cannot be honored by the synthesizer macode"):
        RunSettings.parse({"hints": hints, "synthesizers": ["macode", "joint"]})


def test_paper_method_rejects_aligned():
    with pytest.raises(InputError, match="`aligned` of log a cannot be honored with --method paper"):
        DetectSettings.parse({"hints": {"a": {"aligned": {"x": "b.y"}}}, "method": "paper"})
