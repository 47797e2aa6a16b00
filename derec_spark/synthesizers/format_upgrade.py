"""Upgrading stored models from format 1, which uses other field names and weight keys."""

import re
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

# By dataclass: format-1 field name -> current field name.
_FIELD_RENAMES: dict[str, dict[str, str]] = {
    "ModelBundle": {"keys": "key_range", "parts": "subgroup_models"},
    "UnusedKeyRange": {"first": "start"},
    "SubgroupModel": {"subjects": "subject_count"},
    "ModelMetadata": {"codecs": "encoders"},
    "LogEncoder": {"length": "row_count_sub_column"},
    "SubColumn": {
        "column": "column_name",
        "cycle": "periodic_distribution",
        "high": "upper_bounds",
        "labels": "categories",
        "low": "lower_bounds",
        "shares": "cumulative_fractions",
    },
    "PeriodicDistribution": {"shares": "cumulative_fractions"},
    "TableEncoder": {"fields": "sub_columns", "forms": "column_encoders"},
    "CategoricalEncoder": {"form": "encoder_type"},
    "IntegerEncoder": {"form": "encoder_type", "off_grid": "exact_values"},
    "FloatEncoder": {"form": "encoder_type", "off_grid": "exact_values"},
    "NumericTextEncoder": {
        "form": "encoder_type",
        "listed": "is_discrete",
        "number": "float_encoder",
        "style": "number_format",
    },
    "NumberFormat": {"point": "decimal_separator", "thousands": "thousands_separator"},
    "DatetimeTextEncoder": {
        "form": "encoder_type",
        "layout": "datetime_format",
        "time": "time_encoder",
        "usual_zone": "default_zone",
    },
    "DatetimeFormat": {
        "lower": "lowercase_directives",
        "text": "format_string",
        "unpadded": "unpadded_directives",
        "upper": "uppercase_directives",
    },
    "IdentifierEncoder": {
        "form": "encoder_type",
        "maker": "generator",
        "repeats": "has_repeats",
        "unique": "is_unique",
    },
    "PatternIdGenerator": {"maker": "generator_type", "shapes": "patterns", "vacancies": "collision_filter"},
    "NumericIdGenerator": {
        "after": "upper_start",
        "before": "lower_start",
        "digits": "padded_width",
        "maker": "generator_type",
        "vacancies": "collision_filter",
    },
    "SentinelEncoder": {"exceptions": "sentinels", "form": "encoder_type", "usual": "base_encoder"},
    "ListEncoder": {
        "form": "encoder_type",
        "item": "item_encoder",
        "pools": "item_distributions",
        "recurs": "repeats_within_subject",
    },
    "ItemDistribution": {
        "companions": "frequent_pairs",
        "field": "sub_column",
        "followers": "other_item_probabilities",
        "lead_of": "level_groups",
        "openers": "first_item_probabilities",
    },
    "StructEncoder": {"form": "encoder_type", "members": "field_encoders", "required": "is_required"},
    "JointSynthesizer": {"order": "table_order", "tables": "table_models", "traits": "attribute_sub_columns"},
    "TableModel": {"extremes": "subject_references", "given": "condition_names"},
    "GenerationPlan": {"pace": "min_time_gap", "partners": "alignments", "time": "time_index"},
    "ColumnAlignment": {"field": "sub_column_index", "other": "other_index", "table": "other_table_name"},
    "ColumnStep": {
        "anchors": "linear_references",
        "bounds": "inequalities",
        "field": "sub_column_index",
        "foreign": "cluster_exclusions",
        "lookups": "dependencies",
    },
    "ForbiddenCombinations": {"cells": "cell_indices", "given": "condition"},
    "ColumnReference": {"field": "sub_column_index", "place": "scope", "table": "table_name"},
    "LinearReference": {"shift": "intercept", "source": "reference"},
    "FunctionalDependency": {"field": "dependent_index", "key": "key_index", "table": "mapping"},
    "Inequality": {"side": "sign", "source": "reference", "strict": "is_strict"},
    "RealtabformerSynthesizer": {"family": "models"},
    "RelationalModels": {"parent": "parent_vocabulary"},
    "LevelVocabulary": {"ordered": "ordered_counts"},
    "ChildModelMetadata": {"alphabet": "vocabulary", "was_cut": "is_windowed", "window": "window_size"},
    "ControlSynthesizer": {"family": "models", "rows_as_subjects": "training_row_count"},
    "CtganSynthesizer": {"alphabet": "vocabulary", "rows_as_subjects": "training_row_count"},
    "TabddpmSynthesizer": {"alphabet": "vocabulary", "rows_as_subjects": "training_row_count"},
    "MacodeSynthesizer": {"alphabet": "vocabulary", "rows_as_subjects": "training_row_count"},
}

# By synthesizer: format-1 attribute name of a torch module -> current attribute name.
_PARAMETER_RENAMES: dict[str, dict[str, str]] = {
    "joint": {
        "centre": "context_mean",
        "spread": "context_std",
        "read": "context_projection",
        "think": "residual_layer",
        "project": "input_projection",
        "menu_shift": "head_bias",
        "mix": "head_projection",
        "query": "query_projection",
        "offset": "logit_offset",
    },
    "macode": {
        "first": "first_layer",
        "second": "second_layer",
        "mix": "output_projection",
        "levels": "level_embeddings",
        "place": "column_embeddings",
        "masked": "mask_embedding",
        "inputs": "input_embeddings",
        "outputs": "output_weights",
        "bell": "gaussian_weights",
        "curves": "basis",
        "powers": "score_powers",
    },
    "tabddpm": {"project": "input_projection", "time": "time_embedding"},
}


def upgrade_format_1(
    content: dict[str, Any], content_type: Any, weights: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON `content` of a format-1 manifest or model file, and its `weights`, under the current names.

    `content_type` is the dataclass that `content` is loaded as.
    """
    renames = _PARAMETER_RENAMES.get(content.get("name", ""), {})
    # Only the part after the last slash is a torch parameter path. The rest contains the users' table names.
    attribute_pattern = re.compile(r"\w+(?=[^/]*$)")
    upgraded_weights = {
        attribute_pattern.sub(lambda match: renames.get(match[0], match[0]), key): tensor
        for key, tensor in weights.items()
    }
    return _rename_fields(content, content_type), upgraded_weights


def _rename_fields(value: Any, annotation: Any) -> Any:
    """Rename the keys of each object in `value` that `annotation` types as a dataclass. Other keys are data."""
    if not isinstance(value, dict | list):
        return value
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _rename_fields(value, annotation.__value__)
    if origin in (Union, UnionType):
        return _rename_fields(value, next((member for member in arguments if _has_tag_of(value, member)), Any))
    if origin is list and isinstance(value, list):
        return [_rename_fields(item, arguments[0]) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _rename_fields(item, arguments[1]) for key, item in value.items()}
    if is_dataclass(origin) and isinstance(value, dict):
        field_types = _get_field_types(annotation)
        return {name: _rename_fields(item, field_types.get(name)) for name, item in _rename_keys(value, origin).items()}
    return value


def _rename_keys(value: dict[str, Any], dataclass_type: Any) -> dict[str, Any]:
    renames = _FIELD_RENAMES.get(dataclass_type.__name__, {})
    return {renames.get(key, key): item for key, item in value.items()}


def _has_tag_of(value: Any, member: Any) -> bool:
    """Return whether the union member `member` is a dataclass whose Literal fields all match `value`."""
    if not (isinstance(value, dict) and isinstance(member, type) and is_dataclass(member)):
        return False
    renamed = _rename_keys(value, member)
    literals = {name: hint for name, hint in _get_field_types(member).items() if get_origin(hint) is Literal}
    return all(renamed.get(name) in get_args(hint) for name, hint in literals.items())


def _get_field_types(annotation: Any) -> dict[str, Any]:
    """Return the field types of a dataclass, with the arguments of a generic one substituted."""
    origin = get_origin(annotation) or annotation
    substitutions = dict(zip(origin.__type_params__, get_args(annotation), strict=True))
    hints = get_type_hints(origin)
    return {field.name: substitutions.get(hints[field.name], hints[field.name]) for field in fields(origin)}
