from collections import Counter

from derec_spark.derec.connect import StackedLogSchema
from derec_spark.derec.stack import stack_logs
from simpro_spark.data.logs import prepare_logs


def test_stack_caps_rows_per_subject(spark, monkeypatch):
    monkeypatch.setattr("derec_spark.derec.stack.MAX_ROWS_PER_SUBJECT", 10)
    [log] = prepare_logs({"a": spark.range(103).selectExpr("int(id < 3) AS user", "0 AS x")}, "user").values()
    rows = stack_logs([(log, StackedLogSchema("a", 0, ["x"]))], cap_rows=True).collect()
    assert Counter(row.subject for row in rows) == {0: 10, 1: 3}
