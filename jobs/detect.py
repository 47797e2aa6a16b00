"""Runs `derec detect` under spark-submit, with the same arguments."""

import sys

from derec_spark.cli import main

if __name__ == "__main__":
    main(["detect", *sys.argv[1:]])
