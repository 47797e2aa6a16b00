import numpy as np
import pyarrow as pa

from derec_spark.encoding.sub_columns import MAX_CATEGORY_LEVELS
from tests.support.text_values import generate_name


def test_codes_and_null_like_strings_remain_distinct_categories(round_trip):
    values = ["0311", "311", "NA", "null", "", " ", "_RARE_", "東京", "Ünï", "😀", None] * 6
    assert round_trip(values).values == values


def test_category_requires_five_subjects_regardless_of_row_count(round_trip):
    result = round_trip([*["red"] * 200, *["blue"] * 50, *["secret"] * 40], rows_per_subject=10)
    assert set(result.values) == {"red", "blue"}
    assert "secret" not in result.encoder_json


def test_long_tailed_vocabulary_is_categorical(round_trip):
    common_values = [f"drug {i} mg" for i in range(20)]
    result = round_trip([*common_values * 20, *map(generate_name, range(500))])
    assert result.kind == "category"
    assert set(result.values) == set(common_values)


def test_level_count_is_bounded_for_high_cardinality_categories(round_trip):
    categories = pa.array(np.arange(500_000) % 100_000).cast(pa.string())
    result = round_trip(pa.compute.binary_join_element_wise("sku", categories, "-"))
    assert result.encoder.sub_columns[0].level_count <= MAX_CATEGORY_LEVELS + 1
    assert len(result.column.unique()) > 98_000
