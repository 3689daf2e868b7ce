"""The sizes and options that decide a dense or grouped GEMM's kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.expr import Functor
from cutegen.emitters import activations


class Epilogue(NamedTuple):
    """The options of a dense GEMM call that select its kernel."""

    out: DataType = DataType.bf16
    bias: DataType | None = None
    accumulate: bool = False
    epilogue: Functor | None = None


class ScaledVariant(NamedTuple):
    """The options of a scaled_gemm call that select its kernel."""

    operand: DataType
    out: DataType = DataType.bf16
    bias: DataType | None = None
    epilogue: Functor | None = None

    @property
    def accumulate(self) -> bool:
        return False


DenseVariant = Epilogue | ScaledVariant


@dataclass(frozen=True)
class GemmProblem:
    m: int
    n: int
    k: int
    variant: DenseVariant = Epilogue()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        for name, multiple in (("m", 1), ("n", 8), ("k", 16)):
            size = as_int(name, getattr(self, name), minimum=1)
            if size % multiple:
                raise ArgumentError(f"{name} is {size}; it must be a multiple of {multiple}")
            object.__setattr__(self, name, size)

    def __str__(self) -> str:
        variant = self.variant
        op = "blockwise_gemm"
        if isinstance(variant, ScaledVariant):
            op = f"scaled_gemm {short_name(variant.operand)}"
        words = [f"{op} m={self.m} n={self.n} k={self.k} out={short_name(variant.out)}"]
        words += [f"bias={short_name(variant.bias)}"] if variant.bias else []
        words += ["accumulate"] if variant.accumulate else []
        words += [variant.epilogue.word] if variant.epilogue else []
        return " ".join(words)


class GroupedVariant(NamedTuple):
    """The options of a grouped GEMM call that select its kernel."""

    grouping: str
    out: DataType = DataType.bf16
    bias: DataType | None = None
    activation: activations.Activation | None = None
    gated: bool = False
    power_of_two: bool = False


@dataclass(frozen=True)
class GroupedProblem:
    groups: int
    rows: int  # the expected number in all groups together
    most_rows: int
    n: int
    k: int
    variant: GroupedVariant

    def __str__(self) -> str:
        grouping, out, bias, activation, gated, power_of_two = self.variant
        words = [
            f"grouped_blockwise_gemm {grouping} groups={self.groups} rows={self.rows}",
            f"most_rows={self.most_rows} n={self.n} k={self.k} out={short_name(out)}",
            bias and f"bias={short_name(bias)}",
            *activations.name_words(activation, gated),
            "pow2" if power_of_two else None,
        ]
        return " ".join(word for word in words if word)
