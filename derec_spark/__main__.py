"""Runs the command line interface as `python -m derec_spark`."""

from derec_spark.cli import main

main()
