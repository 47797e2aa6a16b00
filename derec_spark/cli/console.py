"""Prints the commands' progress and results. User-supplied text is never interpreted as markup."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pyspark import SparkContext
from rich import box
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from derec_spark.config.sections import OutputConfig
from derec_spark.derec.rule import CONSTANT_REASON, VARYING_REASON
from derec_spark.pipeline.inspection import Inspection, iter_column_reports
from derec_spark.pipeline.results import Result

if TYPE_CHECKING:
    from simpro_spark import Audit

_OUTPUT_DESCRIPTIONS = {
    "synthetic": "fully synthetic logs",
    "parties": "one directory per party; only these may leave the clean room",
    "models": "for `derec sample`",
    "audit": "the audit tables",
    "report.html": "open this first",
}


@contextmanager
def show_progress(stage: str) -> Iterator[None]:
    """Show `stage` on stderr: as a spinner with Spark's task counts on a terminal, and otherwise as one line."""
    console, start_time, spinner = _create_console(stderr=True), time.monotonic(), Spinner("dots")
    if not console.is_terminal:
        console.print(f"{stage}...")
        yield
        return

    def render_spinner() -> Spinner:
        spinner.update(text=Text(f"{stage}  {time.monotonic() - start_time:.0f} s  {_format_task_progress()}"))
        return spinner

    with Live(console=console, get_renderable=render_spinner, refresh_per_second=2, transient=True):
        yield
    console.print(f"{stage}  {time.monotonic() - start_time:.1f} s", style="dim")


def show_inspection(inspection: Inspection, as_json: bool) -> None:
    if as_json:
        print(json.dumps(inspection, indent=2))
        return
    console, columns = _create_console(), list(iter_column_reports(inspection))
    for name, log_summary in inspection.items():
        console.print(_format_log_line(name, log_summary, log_summary["contextual"]), style="bold")
        table = Table("column", "share", "kappa", "verdict", "kind", "notes", box=box.SIMPLE_HEAD)
        table.columns[0].overflow = "fold"
        for row in (row for row in columns if row["log"] == name):
            kappa = "-" if row["kappa"] is None else f"{row['kappa']:z.2f}"
            verdict = "contextual" if row["contextual"] else "varying"
            notes = "; ".join(_format_column_notes(row))
            table.add_row(row["column"], f"{row['share']:.1%}", kappa, verdict, row["kind"], notes)
        console.print(table, soft_wrap=False)
        if rules := log_summary.get("rules"):
            console.print(_build_rule_table(rules), soft_wrap=False)
    console.print("Each of these can be overridden under `hints` in a --config file. --json prints them as hints.")


def show_summary(
    result: Result, run_metadata: dict[str, Any], output_directory: str, output_config: OutputConfig
) -> None:
    console = _create_console()
    for line in _format_summary_lines(result, run_metadata):
        console.print(line)
    if result.audit and result.audit.fidelity and len(result.audit.verdicts) > 1:
        console.print(_build_comparison_table(result.audit), soft_wrap=False)
    console.print(f"\nIn {output_directory}:")
    for output_name, description in _OUTPUT_DESCRIPTIONS.items():
        if any(output.partition("/")[0] == output_name for output in run_metadata["outputs"]):
            console.print(f"  {output_name:12} {description}")
    if output_config.files:
        console.print(f"The tables are in the schema {output_config.out}.")


def _format_summary_lines(result: Result, run_metadata: dict[str, Any]) -> Iterator[str]:
    # Only `run` and `synthesize` return models, and only `sample`, which reads no real logs, returns no audit.
    """Yield the summary of a run. Every key of `run_metadata` that the run's command writes is required."""
    has_trained, subject_counts = result.models is not None, run_metadata["subjects"]
    if result.audit is not None:
        for name, log_summary in run_metadata["logs"].items():
            yield _format_log_line(name, log_summary, log_summary["contextual"] if has_trained else None)
        total_count, shared_count = subject_counts["all"], subject_counts["in_every_log"]
        holdout_clause = f", {subject_counts['held_out']:,} held out for the audit" if has_trained else ""
        yield f"{total_count:,} subjects, {shared_count:,} of them in every log{holdout_clause}."
    if has_trained:
        if run_metadata["settings"]["subgroup"]:
            yield f"{_format_count(len(run_metadata['subgroups']), 'subgroup')}."
        yield from _format_model_lines(run_metadata["models"])
    if result.synthetic:
        yield f"{subject_counts['synthetic']:,} synthetic subjects."
    yield from run_metadata["notes"]
    if result.audit:
        yield ""
        yield result.audit.headline


def _build_rule_table(rules: list[dict[str, Any]]) -> Table:
    table = Table("hint", "rule", "subjects", "fraction of rows", box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap, table.columns[1].overflow = True, "fold"
    for rule in rules:
        # Only a rule without exceptions is shown as 1.000.
        fraction = min(rule["fraction"], 0.999) if rule["fraction"] < 1 else 1
        table.add_row(rule["hint"], rule["description"], f"{rule['subject_count']:,}", f"{fraction:.3f}")
    return table


def _build_comparison_table(audit: "Audit") -> Table:
    """Return SIMPRO's improvement counts in the layout of the paper's Table 2."""
    primary_synthesizer, rows = audit.verdicts[0].name, audit.fidelity["comparison"]
    rows = rows[rows["subgroup"].isna() & (rows["synthesizer"] == primary_synthesizer)]
    table = Table(f"Pairs of columns: {primary_synthesizer} against", *rows["against"], box=box.SIMPLE_HEAD)
    for row_label, outcome in (("Improved", "better"), ("No change", "unchanged"), ("Worsened", "worse")):
        table.add_row(row_label, *(f"{count:,}" for count in rows[f"p_value_{outcome}"]))
    return table


def _format_model_lines(models: list[dict[str, Any]]) -> Iterator[str]:
    for synthesizer in dict.fromkeys(model["synthesizer"] for model in models):
        synthesizer_models = [model for model in models if model["synthesizer"] == synthesizer]
        devices = sorted({"CPU" if model["device"] == "cpu" else "GPU" for model in synthesizer_models})
        presets = sorted({model["preset"] for model in synthesizer_models} - {None})
        preset_clause = "".join(f", preset {preset}" for preset in presets)
        resumed_count = sum(model["resumed"] for model in synthesizer_models)
        resumed_clause = f", {resumed_count} of them finished by an earlier run" if resumed_count else ""
        task_phrase = _format_count(len(synthesizer_models), "training task")
        yield f"{synthesizer}: {task_phrase} on {' and '.join(devices)}{preset_clause}{resumed_clause}."
        note_counts = Counter(note for model in synthesizer_models for note in model["notes"])
        yield from (f"  {note}" for note, _ in note_counts.most_common(5))


def _format_log_line(name: str, log_summary: dict[str, Any], contextual_columns: list[str] | None) -> str:
    """Return the counts of one log. `contextual_columns` is None if Detect did not run."""
    line = f"{name}: {log_summary['rows']:,} rows of {log_summary['subjects']:,} subjects"
    if contextual_columns is not None:
        line += f", {_format_count(len(contextual_columns), 'contextual column')}"
    if null_key_count := log_summary["rows_without_subject"]:
        line += f"; {null_key_count:,} more rows have a null subject and are excluded"
    return f"{line}."


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_column_notes(row: dict[str, Any]) -> Iterator[str]:
    if row["reason"] not in (CONSTANT_REASON, VARYING_REASON):
        yield row["reason"]
    if row["orders_rows"]:
        yield "orders the rows"
    if row["looked_up_from"]:
        yield f"determined by {row['looked_up_from']}"
    if row["at_most"]:
        yield f"at most {', '.join(row['at_most'])}"
    if row["aligned_with"]:
        yield f"aligned with {row['aligned_with']}"


def _format_task_progress() -> str:
    """Return the active stages' completed and total task counts, or "" without a SparkContext (Spark Connect)."""
    context = SparkContext._active_spark_context
    if context is None:
        return ""
    tracker = context.statusTracker()
    stages = [stage for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()) if stage]
    completed_count = sum(stage.numCompletedTasks for stage in stages)
    task_count = sum(stage.numTasks for stage in stages)
    return f"{completed_count}/{task_count} tasks" if task_count > 1 else ""


def _create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console
