from collections import Counter

import pandas as pd
import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_schema

from derec_spark.derec import detect
from derec_spark.derec.connect import StackedLogSchema, connect_logs, denormalize_log
from derec_spark.derec.rule import ContextualRule
from derec_spark.derec.stack import stack_logs
from simpro_spark.data.logs import prepare_logs


def iter_rows(table):
    return zip(*table.to_pydict().values(), strict=True)


def test_round_trip_preserves_rare_values_and_unshared_subjects(spark, ads_log):
    tables = {
        "a": ads_log.drop(columns="city"),
        "only_context": pd.DataFrame({"user": [1, 1, 9001], "age": [30, 30, 40]}),
        "only_key": pd.DataFrame({"user": [1, 1, 9002]}),
    }
    logs = prepare_logs({name: spark.createDataFrame(table) for name, table in tables.items()}, "user")
    detections = detect.detect_contextual_columns(logs, dict.fromkeys(logs, ContextualRule()))
    stacked_schemas = [
        StackedLogSchema(name, i, list(tables[name])[1:], detections[name].contextual_columns)
        for i, name in enumerate(logs)
    ]
    stacked = stack_logs(zip(logs.values(), stacked_schemas, strict=True), cap_rows=False)
    keys, batch = connect_logs(stacked.toArrow(), stacked_schemas)

    assert len(keys) == 4002
    assert batch["a"].parent.shape == (4002, 2)
    assert batch["only_context"].child.num_columns == 0
    for stacked_schema in stacked_schemas:
        batches = denormalize_log(
            keys, batch[stacked_schema.name], stacked_schema, to_arrow_schema(stacked.schema.toNullable())
        )
        restored = pa.Table.from_batches(batches).select(["subject", *stacked_schema.stacked_columns])
        assert Counter(iter_rows(restored)) == Counter(iter_rows(pa.table(tables[stacked_schema.name])))
