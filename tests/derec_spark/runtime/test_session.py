import os
import subprocess
import sys

import pandas as pd
import pytest

import derec_spark
from derec_spark.io.sizes import MAX_SMALL_INPUT_CELLS, is_small_input

SCRIPT = """
import os, pathlib
import derec_spark
from pyspark.sql import SparkSession

with derec_spark.session(delta=False, small=True) as spark:
    print(spark.range(3).count(), spark.conf.get("spark.driver.host"))
    spark.range(3).mapInArrow(lambda batches: batches, "id long").collect()
    print(*{oct(path.stat().st_mode & 0o777) for path in pathlib.Path(os.environ["SPARK_LOCAL_DIRS"]).iterdir()})
print(SparkSession.getActiveSession())
"""


@pytest.mark.spark
def test_a_script_gets_a_session_on_loopback_with_private_shuffle_files_and_no_warning(tmp_path):
    environment = os.environ | {"SPARK_LOCAL_DIRS": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert process.stdout.replace("localhost", "127.0.0.1").split() == ["3", "127.0.0.1", "0o700", "None"]
    assert process.stderr == ""


@pytest.mark.spark
def test_failed_context_creation_names_the_java_versions_and_the_cause():
    script = (
        "from derec_spark.runtime.session import start_embedded_session\n"
        "start_embedded_session(delta=False, small=True, settings={'spark.master': 'local[0]'})"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    message = process.stderr.splitlines()[-1]
    assert "InputError" in message and "Java 17 or 21" in message and "0 threads" in message


def test_active_session_is_reused_and_not_stopped(spark):
    with derec_spark.session() as session:
        assert session is spark
    assert spark.range(3).count() == 3


def test_compressed_parquet_size_is_measured_in_cells(tmp_path):
    for name, row_count in {"small": 10, "large": MAX_SMALL_INPUT_CELLS + 1}.items():
        pd.DataFrame({"x": False}, index=pd.RangeIndex(row_count)).to_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "small.csv").write_text("x\n1\n")
    assert is_small_input([str(tmp_path / "small.parquet"), str(tmp_path / "small.csv")])
    assert not is_small_input([str(tmp_path)])
    assert not is_small_input(["main.room.a"])
