"""The base class of all settings: frozen, with errors that name the key and suggest a valid one."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from derec_spark.config.suggestions import suggest_name
from simpro_spark.errors import InputError


class StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    display_name: ClassVar[str] = "this section"
    """Names the model in error messages."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                suggestion = suggest_name(str(key), cls.model_fields)
                raise InputError(f"There is no setting {key!r} for {cls.display_name}. {suggestion}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise InputError for the first invalid one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            message = f"Setting {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}."
            if first_error["type"] == "literal_error":
                valid_values = re.findall("'(.*?)'", first_error["ctx"]["expected"])
                message += " " + suggest_name(str(first_error["input"]), valid_values)
            raise InputError(message) from None
