"""The command line interface."""

from derec_spark.cli.app import main

__all__ = ["main"]
