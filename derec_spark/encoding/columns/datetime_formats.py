"""Infers datetime formats such as "%d/%m/%Y %H:%M", and parses and formats whole columns with them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.encoding.columns.conversions import to_integer_text, to_mask
from derec_spark.encoding.columns.value_counts import SAMPLE_SIZE, ValueCounts
from derec_spark.encoding.protection import compute_protected_range
from derec_spark.encoding.sub_columns import get_null_mask

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_NAMES_BY_DIRECTIVE = {"B": _MONTHS, "b": [month[:3] for month in _MONTHS], "a": _WEEKDAYS, "p": ["AM", "PM"]}
_REGEX_BY_DIRECTIVE = {directive: f"(?i:{'|'.join(names)})" for directive, names in _NAMES_BY_DIRECTIVE.items()}
_REGEX_BY_DIRECTIVE |= {"Y": r"\d{4}", "z": r"Z| ?UTC| [A-Z]{1,3}T| ?[+-]\d\d(?::?\d\d)?"}
_MICROS_BY_DIRECTIVE = {"H": 3600 * 10**6, "M": 60 * 10**6, "S": 10**6}
_MICROS_PER_DAY = 86400 * 10**6

_DATE_ORDERS = "%Y_%m_%d", "%d_%m_%Y", "%m_%d_%Y", "%d_%m_%y", "%m_%d_%y"
_DATE_FORMATS = [
    *(order.replace("_", separator) for order in _DATE_ORDERS for separator in "-/."),
    *(order.replace("_", separator) for order in ("%d_%b_%Y", "%d_%b_%y") for separator in ("-", "/", " ", "")),
    *("%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%a, %d %b %Y"),
]
_TIME_FORMATS = ["%H:%M", "%H:%M:%S", "%H:%M:%S%f", "%I:%M %p", "%I:%M:%S %p"]
_COMPACT_FORMATS = ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S%3", "%Y%m"]
_OTHER_FORMATS = ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%Y%m%d %H:%M:%S", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%S%z"]
_OTHER_FORMATS += ["%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S%z %Y"]
_DURATION_FORMAT = "%M:%S%f"
_COMPACT_YEAR_RANGE = 1800, 2199
"""The years that are valid in formats without separators, which would otherwise match many integers."""


@dataclass(frozen=True)
class DatetimeFormat:
    """A strftime format, except that %f is an optional decimal point with a fraction, and %3 is milliseconds."""

    format_string: str
    unpadded_directives: str = ""
    """The directives that are formatted without a leading zero."""
    fraction_digits: int = 6
    uppercase_directives: str = ""
    lowercase_directives: str = ""
    """The directives whose names are formatted in lowercase. `uppercase_directives` is the counterpart."""

    @property
    def is_monthly(self) -> bool:
        return "%Y" in self.format_string and "%d" not in self.format_string

    def extract_components(self, text: pa.Array) -> dict[str, pa.Array]:
        """Return the substrings of `text` by directive, with null where `text` does not match."""
        matches = pc.extract_regex(text, "^" + "".join(map(self._build_token_regex, self._split_tokens())) + "$")
        return {field.name[1:]: component for field, component in zip(matches.type, matches.flatten(), strict=True)}

    def parse_timestamps(self, text: pa.Array) -> pa.Array:
        """Parse `text` as timestamps without a zone, with null where it is not a valid time in this format."""
        components = self.extract_components(text)
        numbers = {
            directive: _parse_component(directive, component)
            for directive, component in components.items()
            if directive != "z"
        }
        year = np.where(numbers["y"] < 69, 2000, 1900) + numbers["y"] if "y" in numbers else numbers.get("Y", 1970)
        month, day = numbers.get("m", numbers.get("b", numbers.get("B", 0)) + 1), numbers.get("d", 1)
        hour = numbers["I"] % 12 + 12 * numbers["p"] if "I" in numbers else numbers.get("H", 0)
        months = np.broadcast_to((year - 1970) * 12 + month - 1, len(text)).astype("M8[M]")
        date = months.astype("M8[D]") + np.asarray(day - 1, "m8[D]")
        min_year, max_year = _COMPACT_YEAR_RANGE if self.format_string in _COMPACT_FORMATS else (1, 9999)
        is_valid = ~get_null_mask(next(iter(components.values()))) & (date.astype("M8[M]") == months)
        is_valid &= (min_year <= year) & (year <= max_year) & (month >= 1) & (month <= 12)
        is_valid &= (hour < 24) & (numbers.get("M", 0) < 60) & (numbers.get("S", 0) < 60)
        time_micros = sum(
            (numbers | {"H": hour}).get(directive, 0) * micros for directive, micros in _MICROS_BY_DIRECTIVE.items()
        )
        micros = (
            date.astype(np.int64) * _MICROS_PER_DAY + time_micros + numbers.get("f", 0) + 1000 * numbers.get("3", 0)
        )
        return pa.array(micros, pa.timestamp("us"), mask=~is_valid)

    def format_timestamps(self, timestamps: pa.Array, zones: pa.Array | None) -> pa.Array:
        hour = pc.hour(timestamps)
        fraction = pc.add(pc.multiply(pc.millisecond(timestamps), 1000), pc.microsecond(timestamps))
        year, month = pc.year(timestamps), pc.month(timestamps)

        def pad_with_zeros(numbers: pa.Array, width: int) -> pa.Array:
            return pc.utf8_lpad(numbers.cast(pa.string()), width, "0")

        def format_component(directive: str) -> pa.Array:
            match directive:
                case "z":
                    return zones
                case "Y" | "y":
                    return pc.utf8_slice_codeunits(pad_with_zeros(year, 4), 0 if directive == "Y" else 2, 4)
                case "a":
                    return self._get_names(directive).take(pc.day_of_week(timestamps))
                case "b" | "B" | "p":
                    return self._get_names(directive).take(
                        pc.divide(hour, 12) if directive == "p" else pc.subtract(month, 1)
                    )
                case "f" | "3":
                    text = pc.binary_join_element_wise(".", pad_with_zeros(fraction, 6), "000", "")
                    return pc.utf8_slice_codeunits(
                        text, *((0, 1 + self.fraction_digits) if directive == "f" else (1, 4))
                    )
                case "I":
                    number = pa.array([12, *range(1, 12)] * 2).take(hour)
                case _:
                    extractors = {"m": pc.month, "d": pc.day, "H": pc.hour, "M": pc.minute, "S": pc.second}
                    number = extractors[directive](timestamps)
            return pad_with_zeros(number, 1 if directive in self.unpadded_directives else 2)

        return pc.binary_join_element_wise(
            *(format_component(token[1]) if token[0] == "%" else token for token in self._split_tokens()), ""
        )

    def _get_names(self, directive: str) -> pa.Array:
        names = _NAMES_BY_DIRECTIVE[directive]
        if directive in self.uppercase_directives:
            return pa.array(map(str.upper, names))
        if directive in self.lowercase_directives:
            return pa.array(map(str.lower, names))
        return pa.array(names)

    def _split_tokens(self) -> list[str]:
        return re.findall("%.|[^%]+", self.format_string)

    def _build_token_regex(self, token: str) -> str:
        if token[0] != "%":
            return re.escape(token)
        if (directive := token[1]) == "f":
            return r"(?:\.(?P<_f>\d{1,9}))?"
        digits = r"\d{3}" if directive == "3" else r"\d\d?" if directive in self.unpadded_directives else r"\d\d"
        return f"(?P<_{directive}>{_REGEX_BY_DIRECTIVE.get(directive, digits)})"


def infer_datetime_format(value_counts: ValueCounts) -> DatetimeFormat | None:
    """Return the format that parses the most values in `value_counts`, or None if it parses fewer than half."""
    sample = to_integer_text(value_counts.sample_values(SAMPLE_SIZE))
    if pc.sum(pc.match_substring_regex(sample, r"^.{0,16}\d.{0,24}\d.{0,6}$")).as_py() * 2 < len(sample):
        return None
    date_format = value_counts.select_format(_DATE_FORMATS, _parse_date_part)
    separators = [
        separator for separator in (" ", "T", ", ", ":") if pc.any(pc.match_substring(sample, separator)).as_py()
    ]
    datetime_formats = [
        date_format + separator + time_format + zone
        for separator in separators
        for time_format in _TIME_FORMATS
        for zone in ("", "%z")
    ]
    candidates = [
        _build_lenient_format(format_string)
        for format_string in (
            date_format,
            *datetime_formats,
            *_COMPACT_FORMATS,
            *_OTHER_FORMATS,
            *_TIME_FORMATS,
            _DURATION_FORMAT,
        )
    ]
    datetime_format = value_counts.select_format(
        candidates, lambda datetime_format, cells: datetime_format.parse_timestamps(to_integer_text(cells))
    )
    if datetime_format.parse_timestamps(sample).null_count * 2 > len(sample):
        return None
    components = datetime_format.extract_components(to_integer_text(value_counts.distinct_values))
    is_match = ~get_null_mask(next(iter(components.values())))
    if not value_counts.has_min_subjects(is_match):
        return None

    def select_directives(
        directives: Iterable[str], predicate: Callable[[pa.Array], pa.Array], min_fraction: float
    ) -> str:
        """Return the `directives` that satisfy `predicate` in more than `min_fraction` of the matching rows."""
        max_fraction = min_fraction * value_counts.compute_fraction(is_match)
        masks = {
            directive: to_mask(predicate(components[directive])) for directive in directives if directive in components
        }
        return "".join(
            directive for directive, mask in masks.items() if not value_counts.is_negligible(mask, max_fraction)
        )

    fraction_digits = 6
    if "f" in components:
        digit_counts = pc.utf8_length(components["f"]).fill_null(0).to_numpy()
        fraction_digits = max(
            1, int(compute_protected_range(digit_counts[value_counts.codes], value_counts.subject_indices)[1])
        )
    return DatetimeFormat(
        datetime_format.format_string,
        unpadded_directives=select_directives(
            datetime_format.unpadded_directives, lambda component: pc.equal(pc.utf8_length(component), 1), 0.02
        ),
        fraction_digits=fraction_digits,
        uppercase_directives=select_directives(_NAMES_BY_DIRECTIVE, pc.ascii_is_upper, 0.5),
        lowercase_directives=select_directives(_NAMES_BY_DIRECTIVE, pc.ascii_is_lower, 0.5),
    )


def _parse_date_part(date_format: str, cells: pa.Array) -> pa.Array:
    """Parse `cells` with `date_format`, ignoring any time of day."""
    dates = pc.replace_substring_regex(to_integer_text(cells), r"(?:,? |[T:])\d\d?:\d\d.*", "")
    return _build_lenient_format(date_format).parse_timestamps(dates)


def _build_lenient_format(format_string: str) -> DatetimeFormat:
    """Return a format for `format_string` that accepts missing leading zeros where that is unambiguous."""
    # A compact time is ambiguous without its zeros, and 3.10.12 is a version number.
    if "%Y%m" in format_string or ".%y" in format_string:
        return DatetimeFormat(format_string)
    return DatetimeFormat(format_string, "M" if format_string == _DURATION_FORMAT else "mdHI")


def _parse_component(directive: str, component: pa.Array) -> np.ndarray:
    if directive in _NAMES_BY_DIRECTIVE:
        component = pc.index_in(
            pc.ascii_lower(component), pa.array([name.lower() for name in _NAMES_BY_DIRECTIVE[directive]])
        )
    elif directive == "f":
        component = pc.utf8_slice_codeunits(pc.utf8_rpad(component, 6, "0"), 0, 6)
    return component.cast(pa.int64()).fill_null(0).to_numpy()
