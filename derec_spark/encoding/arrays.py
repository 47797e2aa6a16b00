"""Defines a NumPy array type that pydantic serializes as a JSON list."""

from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

FloatArray = Annotated[
    np.ndarray,
    PlainValidator(lambda values: np.asarray(values, dtype=np.float64)),
    PlainSerializer(lambda array: array.tolist()),
]
