from dataclasses import fields

from derec_spark.constraints.cells.rule_set import CellRules
from derec_spark.constraints.column_links import ColumnLinks, find_column_links
from derec_spark.constraints.plan import ColumnStep, GenerationPlan
from derec_spark.synthesizers.model import train_model
from derec_spark.synthesizers.options import TrainingOptions
from tests.support.invoice_logs import generate_invoice_logs
from tests.support.joint_batches import build_batch


def test_copied_columns_extend_through_free_columns_and_stop_at_fixed_ones():
    links = ColumnLinks({*"abcdef"}, {"c", "f"}, [{"b", "c"}, {"a", "b"}, {"c", "d"}])
    assert links.find_copied_columns({"a", "f", "contextual"}) == ({"a", "b"}, {"c"})
    assert links.find_copied_columns({"c"}) == (set(), set())


def test_links_of_a_model_cover_its_keys_totals_and_row_rules():
    logs = generate_invoice_logs(150)
    logs["lines"]["total"] = logs["lines"].groupby("invoice").amount.transform("sum").round(2)
    metadata = train_model(build_batch(logs), TrainingOptions(steps=1)).metadata
    plans = {name: model.plan for name, model in metadata.synthesizer.table_models.items()}
    lines, payments = (find_column_links(name, metadata.structure, metadata.encoders, plans) for name in logs)
    assert lines.fixed_columns == {"invoice", "issued_at", "branch", "amount", "total"}
    assert lines.find_copied_columns({"shelf"}) == ({"shelf", "article"}, set())
    assert lines.find_copied_columns({"units"}) == ({"units", "price"}, {"amount"})
    assert payments.fixed_columns == {"paid_invoice", "paid_at"}


def test_every_rule_type_of_a_plan_is_known():
    """A repair would break a new type of rule, unless `find_column_links` reads it."""
    assert {field.name for plan_type in (GenerationPlan, ColumnStep, CellRules) for field in fields(plan_type)} == {
        *("steps", "time_index", "min_time_gap", "alignments", "is_parent", "entity", "referenced_table"),
        *("sub_column_index", "linear_references", "inequalities", "exclusions", "dependencies", "cluster_exclusions"),
        *("cell_rules", "period", "intervals", "calendars", "state_machines", "pair_dependencies"),
        *("unique_combinations", "null_rules", "clipped_bounds"),
    }
