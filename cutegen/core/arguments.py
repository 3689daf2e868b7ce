"""A kernel's argument list. Its C++ signature and its Python binding are both written from it."""

from dataclasses import dataclass

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import DataType
from cutegen.core.tile import Tile

_TMA_BOX_LIMIT = 256


@dataclass(frozen=True)
class TensorMap:
    """A matrix that TMA moves one `box` at a time."""

    is_scalar = False

    name: str
    box: Tile
    about: str
    # Names another TensorMap. This one has its matrix, and a box only as tall as its last rows.
    tail_of: str | None = None
    multicast: bool = False  # each CTA of a cluster loads an equal part of the box's rows for all

    def __post_init__(self) -> None:
        box = self.box
        if max(box.rows, box.columns) > _TMA_BOX_LIMIT or box.row_bytes % 16:
            raise ArgumentError(
                f"the TMA box of {self.name} is {box.rows} x {box.columns}; its sides must be at "
                f"most {_TMA_BOX_LIMIT} and its rows a multiple of 16 bytes"
            )


@dataclass(frozen=True)
class AtomMap:
    """A tensor of any rank whose box is one swizzle atom column wide. A launch sets the rest."""

    is_scalar = False

    name: str
    atom: Tile
    about: str


@dataclass(frozen=True)
class Strided:
    """A tensor that threads address themselves, with any strides."""

    is_scalar = False

    name: str
    dtype: DataType
    rank: int
    about: str
    written: bool = False
    view_of: str | None = None  # the TensorMap whose address and strides it shares


@dataclass(frozen=True)
class Int32:
    is_scalar = True
    number = "int"  # in C++ and in Python

    name: str
    about: str


@dataclass(frozen=True)
class Float32:
    is_scalar = True
    number = "float"

    name: str
    about: str


Argument = TensorMap | AtomMap | Strided | Int32 | Float32


def tensor_of(argument: TensorMap | AtomMap | Strided) -> str:
    """The tensor that the argument points into."""
    match argument:
        case TensorMap(tail_of=str(other)) | Strided(view_of=str(other)):
            return other
    return argument.name


def parameters(argument: Argument) -> tuple[str, ...]:
    """Return what a binding's `launch` takes for this argument. A tensor's address comes first."""
    match argument:
        case TensorMap(name, tail_of=None):
            return name, f"{name}_shape", f"{name}_strides"
        case AtomMap(name):
            return name, f"{name}_shape", f"{name}_strides", f"{name}_box"
        case Strided(name, view_of=None):
            return name, *(f"{name}_stride{dim}" for dim in range(argument.rank))
        case Int32(name) | Float32(name):
            return (name,)
    return ()
