"""Tests the tables of one complete audit on Spark, and its report in a browser."""

import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy.stats import false_discovery_control, ks_2samp

import simpro_spark as simpro
from simpro_spark.data.schema import HOLDOUT_SOURCE
from tests.support import clinic_logs
from tests.support.log_transforms import get_subject_keys, permute_subject_keys, prefix_keys

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}"
MARKUP_COLUMN_NAME = "</title><b id=injected>`a.b`"
CANARIES = ["secret.example", "Rareitis", "987654321", "9.88e+08", "Quartet", "tiny subgroup"]
COLUMN_COUNT = 12


def add_markup_and_rare_values(logs):
    """Return `logs` with HTML and Jinja markup, and with values that fewer than MIN_SUBJECTS subjects have."""
    a, b = logs["a"], logs["b"]
    is_first_subject, is_rare_group = a["subject"] == a["subject"][0], a["subject"].isin(a["subject"].unique()[1:5])
    a = a.assign(
        ward=a["ward"].replace("ward 1", MARKUP).mask(is_first_subject, "Rareitis").mask(is_rare_group, "Quartet"),
        email=a["subject"].astype(str) + "@secret.example",
        **{MARKUP_COLUMN_NAME: a["age"] % 3},
    )
    b = b.assign(cost=b["cost"].mask(b.index == 0, 987654321), site="main")
    return {"a": pd.concat([a, *[a[is_first_subject][:1]] * 400]), "b": b}


@pytest.fixture(scope="module")
def audit_result(spark, spark_converter):
    def assign_subgroups(logs):
        subjects = get_subject_keys(logs)
        groups = np.where(np.arange(len(subjects)) < 4, "tiny subgroup", np.resize(["odd", MARKUP], len(subjects)))
        members = spark_converter({"members": pd.DataFrame({"subject": subjects, "subgroup": groups})})["members"]
        return simpro.Grouped(spark_converter(logs), members)

    real = add_markup_and_rare_values(clinic_logs.generate_logs(400, 0))
    unlinked = permute_subject_keys(add_markup_and_rare_values(clinic_logs.generate_logs(400, 2)), "b", 0)
    synthetic = {"unlinked": assign_subgroups(unlinked), "copy": assign_subgroups(prefix_keys(real))}
    audit = simpro.audit(
        assign_subgroups(real),
        synthetic,
        subject="subject",
        holdout=assign_subgroups(add_markup_and_rare_values(clinic_logs.generate_logs(60, 1))),
    )
    return audit.with_findings(
        decisions=[simpro.Decision("a", MARKUP_COLUMN_NAME, True, 1.0, None, "constant")],
        utility=[simpro.Utility("a", "b.dose", "AUC", 0.5, 0.9, 0.86, 60)],
    )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Yield a browser page, and fail the test if it makes a request, opens a dialog or logs a message."""
    page, events = browser.new_page(offline=True), []
    for event in ("request", "dialog", "pageerror", "console"):
        page.on(event, lambda payload: events.append(payload))
    yield page
    page.close()
    assert not events


def select_overall_rows(table, synthesizer):
    return table[table["subgroup"].isna() & (table["synthesizer"] == synthesizer)]


def test_grid_has_every_pair_per_subgroup_and_overall(audit_result):
    grid = audit_result.tables["grid"]
    assert list(grid) == ["synthesizer", "subgroup", "given", "target", "p_value", "p_pair", "distance"]
    assert set(grid["subgroup"].dropna()) == {"odd", MARKUP} and grid["subgroup"].isna().any()
    assert len(grid.drop_duplicates(list(grid)[:4])) == len(grid) == 2 * 3 * COLUMN_COUNT**2
    assert len(audit_result.tables["holdout_grid"]) == 3 * COLUMN_COUNT**2
    assert np.isfinite(grid[["p_value", "p_pair", "distance"]]).all(axis=None)


def test_differences_match_benjamini_hochberg(audit_result):
    grid, differences = (select_overall_rows(audit_result.tables[name], "unlinked") for name in ("grid", "differences"))
    expected = grid[false_discovery_control(grid["p_pair"]) <= 0.05]
    pairs = set(zip(differences["given"], differences["target"], strict=True))
    assert pairs == set(zip(expected["given"], expected["target"], strict=True)) >= set(clinic_logs.CORRELATED_PAIRS)


def test_comparison_reports_similarity_and_improvement_counts(audit_result):
    first, second = (
        select_overall_rows(audit_result.tables["grid"], name).reset_index() for name in ("copy", "unlinked")
    )
    [row] = select_overall_rows(audit_result.tables["comparison"], "copy").itertuples()
    p_value_gain, distance_gain = first["p_value"] - second["p_value"], second["distance"] - first["distance"]
    assert row.against == "unlinked"
    assert row.similarity_statistic == ks_2samp(first["p_value"], second["p_value"]).statistic
    assert (row.p_value_better, row.p_value_worse) == ((p_value_gain > 0.333).sum(), 0)
    assert row.p_value_better + row.p_value_unchanged == COLUMN_COUNT**2
    assert row.distance_threshold == pytest.approx(distance_gain.abs().median())
    assert (row.distance_better, row.distance_worse) == (COLUMN_COUNT**2 / 2, 0)


def test_ceiling_uses_equal_subject_counts(audit_result):
    ceiling = audit_result.tables["ceiling"].set_index("synthesizer")
    assert dict(ceiling["subjects"]) == {HOLDOUT_SOURCE: 60, "unlinked": 60}
    assert (
        ceiling["mean_distance"]["unlinked"]
        > 1.3 * select_overall_rows(audit_result.tables["grid"], "unlinked")["distance"].mean()
    )
    assert ceiling["differing"][HOLDOUT_SOURCE] == 0 < ceiling["differing_links"]["unlinked"]


def test_first_synthesizer_determines_verdict(audit_result):
    assert audit_result.verdict.passed and not audit_result.verdicts[1].passed
    privacy = audit_result.tables["privacy"].set_index(["synthesizer", "measure", "scope"])
    closest = privacy.loc["copy", "distance to closest record", "a"]
    disclosed = privacy.loc["copy", "attribute disclosure, K = 1", "a"]
    assert closest["training"] == 0 < closest["holdout"] and disclosed["training"] > disclosed["holdout"] + 0.2
    assert 0 < privacy.loc[("unlinked", "k-anonymity", "a"), "holdout"] < 0.5


def test_report_and_tables_omit_rare_values(audit_result):
    text = audit_result.html() + "".join(table.to_csv() for table in audit_result.tables.values())
    assert [canary for canary in CANARIES if canary in text] == []
    assert audit_result.tables["lengths"].query("log == 'a'")["level"].iloc[-1] in ("from 9", "from 17")


def test_frames_converts_every_table_to_spark(audit_result, spark):
    frames = audit_result.frames(spark)
    assert list(frames) == list(audit_result.tables)
    assert dict(frames["grid"].dtypes)["subgroup"] == "string"
    assert frames["privacy"].where("passed is null").count() > 0


def test_report_renders_all_sections_with_escaped_markup(audit_result, page):
    page.set_content(audit_result.html())
    assert page.inner_text("h1") == "No leak of real subjects was found"
    assert "that link the logs" in page.inner_text("header") and "keeps 90%" in page.inner_text("header")
    sections = ["summary", "derec", "grid", "worst", "shapes", "lengths", "p-values", "comparison", "privacy"]
    assert page.eval_on_selector_all("section", "elements => elements.map(element => element.id)") == sections
    assert page.locator("#grid rect").count() == COLUMN_COUNT**2
    assert page.locator("#grid .differs").count() == len(
        select_overall_rows(audit_result.tables["differences"], "unlinked")
    )
    assert page.locator("#worst .marked").count() and page.locator("#comparison .outcomes").count() == 6
    assert page.locator("#p-values polyline").first.bounding_box()["width"] > 100
    assert page.locator("img, script, #injected").count() == 0
    assert MARKUP in page.inner_text("#shapes") and MARKUP_COLUMN_NAME in page.inner_text("#derec")
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_notebook_report_is_isolated_in_iframe(audit_result, page):
    page.set_content(f"<style>h1 {{ display: none }}</style>{audit_result._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text().startswith("No leak")


def test_report_header_shows_gate_failure(audit_result, page):
    page.set_content(simpro.Audit.from_verdict(audit_result.verdicts[1]).html())
    assert page.inner_text("h1").startswith("Do not share") and "exact copies" in page.inner_text("header")
    assert page.locator("#privacy td .refused").first.is_visible()
