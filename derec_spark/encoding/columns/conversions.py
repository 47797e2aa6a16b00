"""Converts losslessly between Arrow types and the two representations that encoders use: text and integers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

_INTEGER_DECIMAL_TYPE = pa.decimal128(38, 0)


def is_text_type(data_type: pa.DataType) -> bool:
    return types.is_string(data_type) or types.is_large_string(data_type)


def is_binary_type(data_type: pa.DataType) -> bool:
    return types.is_binary(data_type) or types.is_large_binary(data_type)


def is_temporal_type(data_type: pa.DataType) -> bool:
    return types.is_date32(data_type) or types.is_timestamp(data_type)


def to_mask(column: pa.Array) -> np.ndarray:
    """Convert the boolean `column` to a NumPy mask, with False for null."""
    return column.fill_null(False).to_numpy(zero_copy_only=False)


def nullify_outside_mask(column: pa.Array, row_mask: np.ndarray) -> pa.Array:
    """Return `column` with null in the rows outside `row_mask`."""
    return pc.if_else(row_mask, column, pa.scalar(None, column.type))


def to_text(column: pa.Array) -> pa.Array:
    """Convert `column` to strings. Binary values become hexadecimal, and temporal values their stored integers."""
    if is_binary_type(column.type):
        return pa.array([None if cell is None else cell.hex() for cell in column.to_pylist()], pa.string())
    return (column.view(_get_storage_type(column.type)) if is_temporal_type(column.type) else column).cast(pa.string())


def from_text(text: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Convert `text` to `data_type`, as the inverse of `to_text`."""
    if types.is_null(data_type):
        return pa.nulls(len(text))
    if is_binary_type(data_type):
        cells = (cell and bytes.fromhex(cell) for cell in text.to_pylist())
        return pa.array([b"" if cell == "" else cell for cell in cells], data_type)
    return (
        text.cast(_get_storage_type(data_type)).view(data_type) if is_temporal_type(data_type) else text.cast(data_type)
    )


def to_integer_text(column: pa.Array) -> pa.Array:
    """Convert `column` like `to_text`, but format floats as integers, without a fraction or an exponent."""
    return to_text(column.cast(pa.int64(), safe=False) if types.is_floating(column.type) else column)


def to_integers(column: pa.Array) -> np.ndarray:
    """Convert `column` to integers in the unit of its type, such as days, microseconds or cents, with 0 for null.

    The result is an object array of Python integers if a value exceeds 64 bits.
    """
    if is_temporal_type(column.type):
        column = column.view(_get_storage_type(column.type))
    elif types.is_decimal(column.type):
        column = column.view(_INTEGER_DECIMAL_TYPE)
    elif types.is_floating(column.type):
        return np.nan_to_num(column.to_numpy(zero_copy_only=False)).clip(-(2**62), 2**62).astype(np.int64)
    try:
        return column.cast(pa.int64()).fill_null(0).to_numpy()
    except pa.ArrowInvalid:
        return np.array([int(cell or 0) for cell in column.to_pylist()], object)


def from_integers(integers: np.ndarray, is_null: np.ndarray, data_type: pa.DataType) -> pa.Array:
    column = pa.array(integers, _INTEGER_DECIMAL_TYPE if integers.dtype == object else pa.int64(), mask=is_null)
    if types.is_decimal(data_type):
        return column.cast(_INTEGER_DECIMAL_TYPE).view(data_type)
    return (
        column.cast(_get_storage_type(data_type)).view(data_type)
        if is_temporal_type(data_type)
        else column.cast(data_type)
    )


def _get_storage_type(temporal_type: pa.DataType) -> pa.DataType:
    return pa.int32() if types.is_date32(temporal_type) else pa.int64()
