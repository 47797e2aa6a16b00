"""Writes made-up logs in the layout of DIGIX's download, for conf/paper.yaml.

python -m benchmarks.paper_logs DIR [--users 600]
"""

import argparse
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from derec_spark.cli.demo_data import SUBJECT_COLUMNS, USERS_PER_BLOCK, DemoDataConfig, generate_demo_block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--users", type=int, default=600)
    args = parser.parse_args()
    # With at least 1,500 users, each of the eight largest ad tasks has the paper's 750 joined rows.
    config = DemoDataConfig(
        user_count=args.users, ads_user_fraction=0.5, ads_per_user=6, feeds_per_user=5, ad_task_count=200
    )
    args.output_directory.mkdir(parents=True, exist_ok=True)
    for name in SUBJECT_COLUMNS:
        blocks = [
            generate_demo_block(name, config, block_index)
            for block_index in range(-(-config.user_count // USERS_PER_BLOCK))
        ]
        options = csv.WriteOptions(quoting_style="none")
        csv.write_csv(pa.concat_tables(blocks), args.output_directory / f"train_data_{name}.csv", options)


if __name__ == "__main__":
    main()
