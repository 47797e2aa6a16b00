"""Describes the cell rules of a generation plan."""

from derec_spark.constraints.plan import GenerationPlan
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable


def summarize_cell_rules(plan: GenerationPlan, table: EncodedTable) -> list[RuleSummary]:
    """Return a summary of each rule in `plan`, which `build_plan` built for `table`. A loaded plan has no evidence."""
    rules = plan.cell_rules
    return [
        rule.summarize_rule(table)
        for rule in (
            *([rules.period] if rules.period else []),
            *rules.state_machines,
            *rules.intervals,
            *rules.calendars,
            *rules.pair_dependencies,
            *rules.unique_combinations,
            *rules.null_rules,
        )
    ]
