import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(scope="session")
def spark_converter(spark, tmp_path_factory):
    """Return a function that converts pandas logs to Spark DataFrames via Parquet, which keeps query plans small."""

    def convert_logs(logs):
        directory = tmp_path_factory.mktemp("logs")
        for name, log in logs.items():
            pq.write_table(pa.Table.from_pandas(log, preserve_index=False), directory / name, coerce_timestamps="us")
        return {name: spark.read.parquet(str(directory / name)) for name in logs}

    return convert_logs
