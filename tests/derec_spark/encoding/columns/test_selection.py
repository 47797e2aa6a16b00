import pyarrow as pa
import pytest

from derec_spark.config.limits import MAX_CELL_BYTES
from simpro_spark.errors import InputError


def test_unsupported_column_error_names_the_column(round_trip):
    with pytest.raises(InputError, match=r"'x' has the unsupported type map.*--drop"):
        round_trip([[("a", 1)]] * 10, pa.map_(pa.string(), pa.int32()))
    with pytest.raises(InputError, match="'x' has a cell of more than 1,048,576 bytes"):
        round_trip(["a" * (MAX_CELL_BYTES + 1), *"abcdefghi"])
