from collections import Counter
from datetime import date

import numpy as np
import pyarrow as pa
import pytest


@pytest.fixture
def item_lists(rng):
    """Return lists that each sample from one of two disjoint item groups. Every tenth also has a unique item."""
    item_groups = [[str(100 * group + item) for item in range(12)] for group in (1, 2)]
    lists = [rng.choice(item_groups[i % 2], rng.integers(1, 5), replace=False).tolist() for i in range(1500)]
    return [[*items, f"9{i:04}"] if i % 10 == 0 else items for i, items in enumerate(lists)]


@pytest.mark.parametrize("separator", [None, "^", "|"])
def test_lists_are_resampled_without_rare_items(round_trip, item_lists, separator):
    result = round_trip(
        [separator.join(items) for items in item_lists] if separator else item_lists,
        kind="list" if separator == "|" else None,
    )
    sampled = [text.split(separator) for text in result.values] if separator else result.values
    assert result.kind == "list"
    assert [len(items) for items in sampled] == [len(items) for items in item_lists]
    assert {item for items in sampled for item in items} == {i for items in item_lists for i in items if len(i) == 3}
    assert "90010" not in result.encoder_json
    assert all(len(set(items)) == len(items) for items in sampled)
    assert np.mean([len({item[0] for item in items}) == 1 for items in sampled]) > 0.8
    assert np.mean([a == b for a, b in zip(item_lists, sampled, strict=True) if len(a) > 2]) < 0.1


def test_empty_lists_null_lists_and_null_items_remain_distinct(round_trip):
    values = [[], None, [None], [7]] * 10
    assert round_trip(values, pa.list_(pa.int16())).values == values
    texts = ["", None, "a", "a^a", "a^a^a"] * 10
    assert round_trip([*texts, "a^b"]).values[:50] == texts


def test_rare_list_length_is_clipped(round_trip):
    assert max(map(len, round_trip([[1, 2], [1]] * 20 + [[1] * 500]).values)) == 2


def test_sorted_lists_of_numbers_stay_sorted_and_bounded(round_trip, rng):
    values = np.sort(rng.normal(size=(300, 4)).round(3))
    sampled = np.array(round_trip(values.tolist()).values)
    assert (np.diff(sampled) >= 0).all()
    assert np.sort(values[:, 0])[4] <= sampled.min() < sampled.max() <= np.sort(values[:, -1])[-5]


def test_lists_repeated_within_a_subject_stay_repeated(round_trip, item_lists):
    sampled = round_trip([items for items in item_lists[:400] for _ in range(3)], rows_per_subject=3).values
    assert sampled[::3] == sampled[1::3] == sampled[2::3]


def test_identifier_items_are_generated(round_trip):
    values = [[f"tx{i:05}", f"tx{i + 500:05}"] for i in range(200)]
    item_counts = Counter(item for pair in round_trip(values).values for item in pair)
    assert len(item_counts) == 400
    assert not set(item_counts) & {item for pair in values for item in pair}


def test_categories_with_commas_are_not_detected_as_lists(round_trip):
    assert round_trip(["Smith, Jones", "Miller, Brown", "Lee"] * 10).kind == "category"


def test_structs_are_protected_per_field(round_trip):
    common_values = [
        {"at": {"day": date(2020, 1, 1), "city": "Oslo"}, "tags": ["a"]},
        {"at": None, "tags": []},
        None,
    ] * 10
    result = round_trip([*common_values, {"at": {"day": date(1999, 1, 1), "city": "Hell"}, "tags": ["z"]}])
    assert result.values == [*common_values, common_values[0]]
    assert "Hell" not in result.encoder_json


def test_required_struct_fields_are_never_null(round_trip):
    result = round_trip([{"n": 1}, None] * 10)
    result.quantized_values[:, 0] = 0
    assert result.sample_column().to_pylist() == [{"n": 1}, None] * 10
