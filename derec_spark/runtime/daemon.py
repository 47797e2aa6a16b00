"""The embedded session's Python worker daemon. It preloads modules, which every forked worker inherits."""

import gc
import importlib
import os
import sys

PRELOAD_VARIABLE = "DEREC_PRELOAD"


def main() -> None:
    # Spark prepends its zipped sources to sys.path. They contain no bytecode, and each task would rescan them.
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()
    gc.disable()
    for module in ["pandas", "pyarrow.compute", "pyspark.worker", *os.environ.get(PRELOAD_VARIABLE, "").split()]:
        importlib.import_module(module)
    # Workers run the garbage collector after every task. Freezing excludes the preloaded objects from it.
    gc.freeze()
    gc.enable()
    importlib.import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main()
