"""The commands, example files and links of the documentation."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
README, TUTORIAL, EXAMPLE_DIRECTORY = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/example"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
INSTALL_COMMANDS = [["python3", "-m", "venv", ".venv"], [".venv/bin/pip", "install", "."]]
DEPARTMENT_BY_TOPIC = runpy.run_path(str(EXAMPLE_DIRECTORY / "generate_logs.py"))["DEPARTMENT_BY_TOPIC"]


def read_code_blocks(page, language):
    return [code for block_language, code in CODE_BLOCK.findall(page.read_text()) if block_language == language]


def read_commands(page):
    """Return the arguments of each shell command in `page`. A line with `&&` has several commands."""
    script = "".join(read_code_blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(command) for command in re.split(r"&&|\n", script) if command.strip()]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


def parse_inferences(detect_output):
    """Return the name, share, kappa, verdict and kind of each column in the output of `derec detect`."""
    return [line.split()[:5] for line in detect_output.splitlines() if "%" in line]


def read_delta_table(spark, path):
    return spark.read.format("delta").load(str(path)).toPandas()


def compute_match_rate(ads, orders):
    """Return the fraction of joined rows whose department corresponds to the ad's topic. Chance gives about 0.25."""
    joined = ads.merge(orders, on="user_id")
    return (joined.topic.map(DEPARTMENT_BY_TOPIC) == joined.department).mean()


@pytest.fixture
def checkout(spark, tmp_path, monkeypatch):
    """A working directory with the example files. It depends on `spark` so that the JVM does not start in it."""
    shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "docs/example")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_readme_installs_runs_the_tutorial_command_and_runs_the_tests():
    [run_command] = [command for command in read_commands(TUTORIAL) if command[:2] == [".venv/bin/derec", "run"]]
    assert len(read_code_blocks(README, "sh")) == 2
    assert read_commands(README) == [*INSTALL_COMMANDS, run_command, ["tests/run"]]


def test_tutorial_produces_the_documented_results(run_cli, spark, checkout, capsys):
    *install_commands, detect_command, run_command, archive_command = read_commands(TUTORIAL)
    assert install_commands == INSTALL_COMMANDS
    assert detect_command[0] == run_command[0] == ".venv/bin/derec"

    status, output = run_cli(*detect_command[1:])
    assert status == 0, output
    expected_inferences = parse_inferences(read_code_blocks(TUTORIAL, "text")[0])
    assert len(expected_inferences) == 8
    assert parse_inferences(output) == expected_inferences

    status, output = run_cli(*run_command[1:])
    assert status == 0, output
    assert json.loads((checkout / "out/run.json").read_text())["gate"]["passed"]
    report = (checkout / "out/report.html").read_text()
    assert all(f"<b>{verdict}.</b>" in report for verdict in ("Privacy", "Fidelity", "Utility"))

    real_ads, real_orders = (pd.read_csv(EXAMPLE_DIRECTORY / name) for name in ("ads.csv", "orders.csv"))
    synthetic_ads, synthetic_orders, handback_orders = (
        read_delta_table(spark, checkout / "out" / path)
        for path in ("synthetic/ads", "synthetic/shop", "parties/ads/shop")
    )
    assert list(handback_orders.columns) == list(real_orders.columns)
    assert set(handback_orders.store) == set(real_orders.store)
    assert set(handback_orders.user_id) <= set(real_ads.user_id)
    assert set(synthetic_ads.user_id).isdisjoint(real_ads.user_id)
    expected_rate = pytest.approx(compute_match_rate(real_ads, real_orders), abs=0.15)
    assert compute_match_rate(real_ads, handback_orders) == expected_rate
    assert compute_match_rate(synthetic_ads, synthetic_orders) == expected_rate

    [query_script] = read_code_blocks(TUTORIAL, "python")
    exec(query_script, {})
    output = capsys.readouterr().out
    assert output.count("topic_department") == 2
    real_crosstab = read_code_blocks(TUTORIAL, "text")[-1].split("\n\n")[-1]
    assert real_crosstab in output

    subprocess.run(archive_command, check=True)
    with tarfile.open(checkout / "for-ads.tar.gz") as archive:
        assert {"/".join(name.split("/")[:2]) for name in archive.getnames()} == {"ads", "ads/ads", "ads/shop"}


def test_example_logs_match_their_generator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE_DIRECTORY / "generate_logs.py"), run_name="__main__")
    for name in ("ads.csv", "orders.csv"):
        assert (tmp_path / name).read_text() == (EXAMPLE_DIRECTORY / name).read_text()


def test_quoted_input_matches_the_example_files():
    example_rows = {row for path in EXAMPLE_DIRECTORY.glob("*.csv") for row in path.read_text().split()}
    for block in [read_code_blocks(README, "text")[0], *read_code_blocks(TUTORIAL, "csv")]:
        quoted_rows = {word for word in block.split() if "," in word}
        assert quoted_rows and quoted_rows <= example_rows
    assert read_code_blocks(TUTORIAL, "yaml") == [(EXAMPLE_DIRECTORY / "settings.yaml").read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in list_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {ROOT / link.partition("#")[0] for link in list_relative_links(README)}
    assert set(ROOT.glob("docs/*.md")) <= linked_paths
