"""`derec demo`: the whole pipeline on small made-up logs."""

from typing import Any

from pyspark.sql import SparkSession

from derec_spark.cli.demo_data import SUBJECT_COLUMNS, DemoDataConfig, generate_demo_logs
from derec_spark.cli.execution import run_and_publish
from derec_spark.cli.options import parse_command
from derec_spark.config.commands import RunCommand
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.pipeline.results import Result

DEMO_DATA_CONFIG = DemoDataConfig(
    user_count=1200, ads_user_fraction=0.7, ads_per_user=6, feeds_per_user=4, ad_task_count=60
)
DEMO_SETTINGS = {
    "subject": SUBJECT_COLUMNS,
    "seed": 0,
    "steps": 150,
    "folds": 2,
    "target": "feeds.u_phonePrice",
    "out": "derec-demo",
}


def execute_demo(options: dict[str, Any]) -> None:
    def run_workflow(spark: SparkSession, staging_area: StagingArea, default_seed: int) -> Result:
        with staging_area.track_stage("make up logs"):
            logs = generate_demo_logs(spark, DEMO_DATA_CONFIG)
            tables = {name: staging_area.materialize(log) for name, log in logs.items()}
        result = workflows.run_pipeline(tables, command, staging_area, default_seed)
        result.record["notes"].append("The logs are made up, and training was cut short to keep the demo quick.")
        return result

    command = parse_command(RunCommand, options, DEMO_SETTINGS)
    run_and_publish(run_workflow, [], command, write_report=True)
