"""Times Detect against a groupBy with countDistinct on the made-up ads log, in one Spark session."""

import argparse
import time
from pathlib import Path

from pyspark.sql import functions as F

from benchmarks.demo_data_files import write_demo_logs
from derec_spark.cli.demo_data import SUBJECT_COLUMNS
from derec_spark.derec.detect import detect_contextual_columns
from derec_spark.derec.rule import ContextualRule
from derec_spark.runtime.session import start_embedded_session
from simpro_spark.data.logs import prepare_logs

SUBJECT_COLUMN = SUBJECT_COLUMNS["ads"]


def run_detect(table):
    results = detect_contextual_columns(prepare_logs({"ads": table}, SUBJECT_COLUMN), {"ads": ContextualRule()})
    return [decision.share for decision in results["ads"].decisions]


def run_count_distinct(table):
    columns = [column for column in table.columns if column != SUBJECT_COLUMN]
    distinct_counts = table.groupBy(SUBJECT_COLUMN).agg(*(F.countDistinct(column).alias(column) for column in columns))
    return list(distinct_counts.agg(*(F.avg((F.col(column) == 1).cast("int")) for column in columns)).first())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="directory for the generated input")
    parser.add_argument("--fraction", type=float, default=0.1, help="fraction of DIGIX's subject count")
    arguments = parser.parse_args()
    directory = write_demo_logs(arguments.work_directory, arguments.fraction)["ads"]
    table = start_embedded_session(delta=False, small=False).read.parquet(str(directory))
    seconds, fractions = {}, {}
    for method in (run_detect, run_count_distinct):
        method(table.limit(1000))  # Warm up, so that the timing excludes JVM class loading.
        start = time.monotonic()
        fractions[method] = [round(fraction, 9) for fraction in method(table)]
        seconds[method] = time.monotonic() - start
    assert fractions[run_detect] == fractions[run_count_distinct]
    print(
        f"{table.count():,} rows: Detect {seconds[run_detect]:.1f} s, "
        f"countDistinct {seconds[run_count_distinct]:.1f} s, "
        f"{seconds[run_count_distinct] / seconds[run_detect]:.1f} times as long. Both return the same fractions."
    )


if __name__ == "__main__":
    main()
