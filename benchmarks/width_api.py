"""Runs one command through the Python API. width.py starts this module and reads its last line of output."""

import sys

import derec_spark
from derec_spark.io.sizes import is_small_input


def run_command(spark, command, tables, subject, synthesize_directory, output_directory):
    options = {"seed": 0, "staging": f"{output_directory}/staging"}
    if command == "detect":
        derec_spark.detect(tables, subject=subject).show()
        return
    if command == "impute":
        incomplete_table = spark.read.parquet(f"{synthesize_directory}.incomplete.parquet")
        derec_spark.impute(incomplete_table, seed=0).write.parquet(output_directory)
        return
    if command == "sample":
        result = derec_spark.sample(spark, f"{synthesize_directory}/models", **options)
    elif command == "audit":
        synthetic = {name: spark.read.parquet(f"{synthesize_directory}/synthetic/{name}") for name in tables}
        result = derec_spark.audit(tables, subject=subject, synthetic={"joint": synthetic}, **options)
    else:
        result = getattr(derec_spark, command)(tables, subject=subject, **options)
    for directory, logs in {"synthetic": result.synthetic, **result.parties}.items():
        for name, table in logs.items():
            table.write.parquet(f"{output_directory}/{directory}/{name}")


def main(command, synthesize_directory, output_directory, *assignments):
    """Run `command`. `assignments` are NAME=PARQUET for each table, followed by NAME=KEY for each table."""
    table_count = len(assignments) // 2
    locations, subject = (
        dict(assignment.split("=", 1) for assignment in part)
        for part in (assignments[:table_count], assignments[table_count:])
    )
    with derec_spark.session(delta=False, small=is_small_input(list(locations.values()))) as spark:
        tables = {name: spark.read.parquet(location) for name, location in locations.items()}
        run_command(spark, command, tables, subject, synthesize_directory, output_directory)
        job_count = len(spark.sparkContext.statusTracker().getJobIdsForGroup())
    print(f"{job_count} Spark jobs, {len(sys.modules)} modules on the driver, torch imported: {'torch' in sys.modules}")


if __name__ == "__main__":
    main(*sys.argv[1:])
