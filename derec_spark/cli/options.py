"""Declares the command line options, and merges them with a configuration file into a command's settings."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from derec_spark.config.limits import MAX_IMPUTATIONS
from derec_spark.config.registry import SYNTHESIZERS
from simpro_spark.errors import InputError

if TYPE_CHECKING:
    from derec_spark.config.strict_model import StrictModel

OptionDecorator = Callable[[Any], Any]

CONFIG = click.option("--config", metavar="FILE", help="A YAML file of settings. Options override it.")
SEED = click.option("--seed", type=int, help="The random seed.  [default: a secret seed, saved in run.json]")
CSV = [
    click.option("--delimiter", multiple=True, metavar="[NAME=]CHAR", help="The delimiter of CSV input, or 'tab'."),
    click.option(
        "--encoding", multiple=True, metavar="[NAME=]CODEC", help="The encoding of CSV input.  [default: utf-8]"
    ),
    click.option("--decimal", multiple=True, metavar="[NAME=].|,", help="The decimal mark of CSV input."),
    click.option(
        "--date-order", multiple=True, metavar="[NAME=]dmy|mdy", help="The field order of dates such as 03/04/22."
    ),
    click.option("--max-year", multiple=True, metavar="[NAME=]YEAR", help="The maximum value of a two-digit year."),
    click.option("--header-line", multiple=True, metavar="[NAME=]N", help="The line number of the CSV header."),
    click.option("--null-text", multiple=True, metavar="[NAME=]TEXT", help="A CSV cell value to read as null."),
    click.option("--type", "types", multiple=True, metavar="NAME.COLUMN=TYPE", help="The Spark type of a CSV column."),
]
INPUT = [
    click.argument("tables", nargs=-1, metavar="NAME=LOCATION..."),
    click.option("--subject", multiple=True, metavar="[NAME=]KEY", help="The column that identifies a subject."),
    click.option(
        "--key-matching",
        metavar="exact|normalized",
        help="`normalized` ignores letter case, surrounding whitespace and zero padding in text keys.",
    ),
    CONFIG,
    click.option("--method", metavar="safe|paper", help="`paper` follows the paper literally.  [default: safe]"),
    click.option("--drop", multiple=True, metavar="NAME.COLUMN", help="Exclude a column."),
]
DETECT = [
    click.option(
        "--threshold",
        type=float,
        help="M: the minimum fraction of subjects for which a contextual column is constant.  [default: 0.95]",
    ),
]
OUTPUT = [
    click.option("--out", metavar="DIR", help="A new or empty directory, or a catalog schema."),
    click.option("--files", metavar="DIR", help="With a schema as --out: the directory or Volume for the files."),
    click.option("--format", metavar="delta|parquet|csv", help="The format of the output tables.  [default: delta]"),
    click.option("--overwrite", is_flag=True, help="Replace a finished run."),
]
SUBGROUPS = [
    click.option("--subgroup", metavar="NAME.COLUMN[=V1,V2]", help="Split the subjects by this column's values."),
    click.option("--largest", type=int, metavar="N", help="Model only the N largest subgroups."),
]
SAMPLING = [
    SEED,
    click.option(
        "--subjects", type=int, metavar="N", help="The number of synthetic subjects.  [default: as in the input]"
    ),
    click.option(
        "--temperature",
        type=float,
        metavar="T",
        help="The sampling temperature. Higher values trade fidelity for privacy.  [default: 1]",
    ),
]
TRAINING_BUDGET = [
    click.option("--steps", type=int, metavar="N", help="The maximum number of optimizer steps per network."),
    click.option(
        "--preset", metavar="published|small", help="The model size of the baseline synthesizers.  [default: by device]"
    ),
]
TRAINING = [
    click.option(
        "--synthesizer",
        "synthesizers",
        multiple=True,
        metavar="NAME",
        help=f"{', '.join(SYNTHESIZERS)}. Any after the first are only compared with it.  [default: joint]",
    ),
    *TRAINING_BUDGET,
]
TARGET = click.option("--target", metavar="NAME.COLUMN", help="Report how well a hand-back predicts this column.")
AUDIT_INPUT = [
    click.option(
        "--synthetic",
        multiple=True,
        metavar="NAME=DIR",
        help="The directory of the tables of synthesizer NAME. Repeatable.",
    ),
    click.option(
        "--holdout", metavar="DIR", help="Real tables of subjects excluded from training. Required to evaluate privacy."
    ),
]
IMPUTE = [
    click.argument("location"),
    click.option(
        "--out", required=True, metavar="LOCATION", help="A .csv or .parquet file, a directory or a catalog table."
    ),
    click.option(
        "--draws",
        type=click.IntRange(1, MAX_IMPUTATIONS),
        default=1,
        metavar="M",
        help="The number of imputed copies, which a column `draw` identifies.",
    ),
    click.option(
        "--format", metavar="delta|parquet|csv", help="The format of a directory or catalog table.  [default: delta]"
    ),
    click.option("--overwrite", is_flag=True, help="Replace the table at --out."),
    click.option("--drop", multiple=True, metavar="table.COLUMN", help="Exclude a column."),
    click.option("--seed", type=int, help="The random seed.  [default: 0]"),
]

_CSV_KEYS = ("delimiter", "encoding", "decimal", "date_order", "max_year", "header_line", "null_text")


def add_options(*options: OptionDecorator) -> OptionDecorator:
    def apply_options(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


def parse_command[Command: "StrictModel"](
    command_type: type[Command], options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Command:
    """Merge `defaults`, the --config file and the click `options`, in increasing precedence."""
    overrides = {key: value for key, value in options.items() if value not in (None, ()) and value is not False}
    settings = dict(defaults or {})
    if path := overrides.pop("config", None):
        settings |= _select_command_keys(_read_config(path), command_type, path)
    if "tables" in overrides:
        settings["tables"] = _parse_pairs(overrides.pop("tables"), "A table", "NAME=LOCATION")
    if "synthetic" in overrides:
        settings["synthetic"] = _parse_pairs(overrides.pop("synthetic"), "--synthetic", "NAME=DIR")
    table_names = list(settings["tables"]) if isinstance(settings.get("tables"), dict) else []
    if "subject" in overrides:
        overrides["subject"] = _parse_per_table_values(overrides["subject"], table_names)
    csv = {key: _parse_per_table_values(overrides.pop(key), table_names) for key in _CSV_KEYS if key in overrides}
    if "types" in overrides:
        csv["types"] = _parse_pairs(overrides.pop("types"), "--type", "NAME.COLUMN=TYPE")
    if csv and isinstance(file_csv_options := settings.get("csv") or {}, dict):
        overrides["csv"] = file_csv_options | csv
    return command_type.parse(settings | overrides)


def _select_command_keys(settings: dict[str, Any], command_type: type["StrictModel"], path: str) -> dict[str, Any]:
    """Remove and report the keys that belong to other commands. Unknown keys remain, so validation rejects them."""
    from derec_spark.config.commands import CONFIG_FILE_KEYS

    unused_keys = [key for key in settings if key in CONFIG_FILE_KEYS and key not in command_type.model_fields]
    if unused_keys:
        click.echo(f"derec: This command does not use these keys of {path}: {', '.join(unused_keys)}.", err=True)
    return {key: value for key, value in settings.items() if key not in unused_keys}


def _read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must contain a YAML mapping of settings, such as `subject: user_id`.")
    return settings


def _parse_pairs(arguments: Sequence[str], option_name: str, expected_syntax: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        if not name or not value:
            raise InputError(f"{option_name} must have the form {expected_syntax}, not {argument!r}.")
        if name in pairs:
            raise InputError(f"{option_name} is given twice for {name!r}. Give each its own name.")
        pairs[name] = value
    return pairs


def _parse_per_table_values(arguments: Sequence[str], table_names: Sequence[str]) -> str | dict[str, str]:
    """Parse `arguments` of the form [NAME=]VALUE. A VALUE without NAME is the default for all `table_names`."""
    table_values = {
        name: value
        for name, separator, value in (argument.partition("=") for argument in arguments)
        if name and separator
    }
    default_values = [argument for argument in arguments if "=" not in argument[1:]]
    if len(set(default_values)) > 1:
        first, second, *_ = dict.fromkeys(default_values)
        raise InputError(f"The values {first!r} and {second!r} conflict. Give each a table name, as NAME={first}.")
    if not table_values:
        return default_values[0]
    return dict.fromkeys(table_names, default_values[0]) | table_values if default_values else table_values
