"""Element types: cutlass_library's, with the names that people use for them."""

import sys

from cutegen._errors import ArgumentError

# Importing it parses the command line, and would answer the program's --help with its own.
_arguments, sys.argv = sys.argv, sys.argv[:1]
try:
    from cutlass_library import DataType, DataTypeSize, DataTypeTag
finally:
    sys.argv = _arguments

__all__ = [
    "FLOATS",
    "TYPES_16_BIT",
    "DataType",
    "byte_size",
    "cpp_name",
    "parse_float",
    "short_name",
]

FLOATS = {"bf16": DataType.bf16, "fp16": DataType.f16, "fp32": DataType.f32}
TYPES_16_BIT = (DataType.bf16, DataType.f16)
TYPES_8_BIT = (DataType.e4m3, DataType.s8)
_SHORT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
_TORCH_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def byte_size(dtype: DataType) -> int:
    return int(DataTypeSize[dtype]) // 8


def cpp_name(dtype: DataType) -> str:
    return str(DataTypeTag[dtype])


def short_name(dtype: DataType) -> str:
    return "int8" if dtype == DataType.s8 else _SHORT_NAMES.get(dtype) or str(dtype.name)


def parse_float(argument: str, value: object) -> DataType:
    """Accept bf16, fp16 and fp32 under those names, torch's names or as torch's dtypes."""
    name = str(value).removeprefix("torch.")
    if (dtype := FLOATS.get(_TORCH_NAMES.get(name, name))) is None:
        raise ArgumentError(f"{argument} is {value}; it must be one of {', '.join(FLOATS)}")
    return dtype


def require_float(argument: str, dtype: DataType) -> None:
    if dtype not in _SHORT_NAMES:
        raise ArgumentError(f"{argument} is {dtype}; it must be one of {', '.join(FLOATS)}")
