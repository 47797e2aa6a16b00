"""Run the Python API as a Spark Connect client, with caching and reconfiguration disabled as on serverless compute."""

import json
import sys
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql.connect.conf import RuntimeConf
from pyspark.sql.connect.dataframe import DataFrame

import derec_spark


def raise_unsupported(*arguments, **options):
    raise AssertionError("Serverless compute does not allow this.")


port, reference_directory, output_directory = sys.argv[1:]
spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
spark.conf.set("spark.sql.shuffle.partitions", "3")
DataFrame.cache = DataFrame.persist = DataFrame.checkpoint = DataFrame.localCheckpoint = raise_unsupported
RuntimeConf.set = type(spark).stop = raise_unsupported

tables = {name: spark.read.parquet(f"{reference_directory}/{name}.parquet") for name in "ab"}
settings = json.loads(Path(reference_directory, "out/run.json").read_text())["settings"]
settings = {key: settings[key] for key in ("subject", "subgroup", "steps", "seed")}
result = derec_spark.run(tables, staging=f"{output_directory}/staging", folds=2, **settings)
for name, table in result.synthetic.items():
    table.write.parquet(f"{output_directory}/synthetic/{name}")
assert result.parties["a"]["b"].select("user").distinct().count() == tables["a"].select("user").distinct().count()
assert result.audit.frames(spark)["grid"].count() > 0
