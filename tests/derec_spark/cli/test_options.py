import subprocess
import sys

import pytest

import derec_spark
from derec_spark.cli.options import parse_command
from derec_spark.config.commands import RunCommand, SampleCommand
from simpro_spark.errors import InputError


def test_options_override_config_file(tmp_path):
    (tmp_path / "config.yaml").write_text("tables: {a: x.csv, b: y.csv}\nseed: 5\nsteps: 9\ncsv: {decimal: ','}")
    options = {"seed": 0, "subject": ("id", "b=key"), "encoding": ("a=cp1252",), "types": ("a.zip=string",)}
    command = parse_command(
        RunCommand, {"config": str(tmp_path / "config.yaml"), "overwrite": False, "steps": None, **options}
    )
    assert (command.seed, command.steps, command.subject) == (0, 9, {"a": "id", "b": "key"})
    a_options, b_options = map(command.csv.get_table_options, "ab")
    assert (a_options.encoding, a_options.types) == ("cp1252", {"zip": "string"})
    assert (b_options.encoding, b_options.decimal) == ("utf-8", ",")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temprature": 2}, "nearest valid name is 'temperature'"),
        ({"hints": {"a": {"contxtual": []}}}, "nearest valid name is 'contextual'"),
        ({"hints": {"a": {"kinds": {"x": "categry"}}}}, "hints.a.kinds.x.*nearest valid name is 'category'"),
        ({"csv": {"delimeter": ";"}}, "nearest valid name is 'delimiter'"),
        ({"tables": {"ads": "x"}, "csv": {"encoding": {"ad": "utf-16"}}}, "nearest valid name is 'ads'"),
        ({"method": "save"}, "nearest valid name is 'safe'"),
        ({"synthesizers": ["jiont"]}, "nearest valid name is 'joint'"),
        ({"threshold": 95}, "threshold.*less than or equal to 1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"largest": 3}, "--subgroup"),
    ],
)
def test_invalid_settings_raise_error_with_suggestion(settings, message):
    with pytest.raises(InputError, match=message):
        RunCommand.parse(settings)


def test_a_shared_config_file_reports_unused_keys_and_rejects_unknown_ones(tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text("tables: {a: x.csv}\nfolds: 5\nsubjects: 9")
    assert parse_command(SampleCommand, {"config": str(path), "models": "run"}).subjects == 9
    assert capsys.readouterr().err == f"derec: This command does not use these keys of {path}: tables, folds.\n"
    path.write_text("subjcts: 9")
    with pytest.raises(InputError, match="nearest valid name is 'subjects'"):
        parse_command(SampleCommand, {"config": str(path), "models": "run"})


@pytest.mark.parametrize(
    ("function_name", "arguments", "keywords", "key"),
    [
        ("sample", [None, "models"], {}, "folds"),
        ("synthesize", [{}], {"subject": "user"}, "folds"),
        ("detect", [{}], {"subject": "user"}, "steps"),
        ("audit", [{}], {"subject": "user", "synthetic": {}}, "temperature"),
        ("run", [{}], {"subject": "user"}, "overwrite"),
        ("impute", [None], {}, "subjects"),
    ],
)
def test_a_function_rejects_the_keywords_of_other_commands(function_name, arguments, keywords, key):
    with pytest.raises(InputError, match=f"There is no setting '{key}'"):
        getattr(derec_spark, function_name)(*arguments, **keywords, **{key: 5})


def test_help_imports_no_heavy_dependencies():
    code = "import sys; from derec_spark.cli import main; main(['run', '--help']); print(*sys.modules)"
    output_tokens = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--subject" in output_tokens
    assert not {"pyspark", "torch", "pandas", "pyarrow", "pydantic"} & set(output_tokens)
