"""Compare the fidelity, privacy and time of `derec synthesize` with those of MOSTLY AI's TabularARGN.

    python -m benchmarks.peer prepare DATA
    uv sync --script benchmarks/peer/mostlyai_runner.py
    python -m benchmarks.peer compare DATA/oulad DATA/eicu DATA/f1 \\
        --peer-python "$(uv python find --script benchmarks/peer/mostlyai_runner.py)"

Without --peer-python, only derec runs.
"""

import argparse
from pathlib import Path

from benchmarks.peer.comparison import print_comparison
from benchmarks.peer.preparation import prepare_dataset
from benchmarks.peer.recipes import RECIPES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peer", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)

    prepare = commands.add_parser("prepare", help="download the data sets and split their subjects")
    prepare.add_argument("output_directory", type=Path, help="gets one subdirectory for each data set")
    prepare.add_argument("--datasets", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    prepare.add_argument(
        "--download-directory",
        type=Path,
        help="holds the publishers' files; only missing ones are downloaded (default: output_directory/downloads)",
    )
    prepare.add_argument("--max-train-subjects", type=int, default=3000, help="default: %(default)s")
    prepare.add_argument("--seed", type=int, default=0, help="of the split (default: %(default)s)")

    compare = commands.add_parser("compare", help="run and score the synthesizers, and print a Markdown table")
    compare.add_argument("dataset_directories", nargs="+", type=Path, help="written by `prepare`")
    compare.add_argument("--seeds", type=int, default=3, help="derec runs to average; 0 skips derec (default: 3)")
    compare.add_argument("--peer-python", type=Path, help="the peer's interpreter (default: skip the peer)")
    compare.add_argument("--peer-minutes", type=float, default=10, help="training time limit per table (default: 10)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.command == "compare":
        print_comparison(arguments.dataset_directories, arguments.seeds, arguments.peer_python, arguments.peer_minutes)
        return
    for name in arguments.datasets:
        summary = prepare_dataset(
            RECIPES[name],
            arguments.download_directory or arguments.output_directory / "downloads",
            arguments.output_directory / name,
            arguments.max_train_subjects,
            arguments.seed,
        )
        print(summary)


if __name__ == "__main__":
    main()
