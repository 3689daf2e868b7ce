"""The registry of kernel families, and of the schedules that can run each op."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.archs import Arch
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec

SpecT = TypeVar("SpecT", bound=Spec)
ClassT = TypeVar("ClassT", bound=type[Any])
TableT = TypeVar("TableT")
ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Entry(Generic[SpecT, ConfigT]):
    """One tile config, together with the schedule whose table lists it."""

    schedule: type[SpecT]
    config: ConfigT


class Schedules(Generic[SpecT, TableT]):
    """The schedules that can run one op. A schedule is a spec class with a table for each target.

    A table holds the schedule's tile configs and cost constants, in a form that its family defines.
    """

    def __init__(self, op: str) -> None:
        self.op = op
        self._tables: dict[type[SpecT], Mapping[str, TableT]] = {}

    def register(self, tables: Mapping[str, TableT]) -> Callable[[ClassT], ClassT]:
        """Return a decorator that registers a spec class with its tables, keyed by target name."""

        def decorate(schedule: ClassT) -> ClassT:
            self._tables[schedule] = tables
            return schedule

        return decorate

    def supports(self, arch: Arch) -> bool:
        return any(arch.name in tables for tables in self._tables.values())

    def on(self, arch: Arch) -> list[tuple[type[SpecT], TableT]]:
        """Return each schedule that has a table for the target, in the order of registration.

        Raises:
            UnsupportedError: No schedule has a table for the target.
        """
        if not self.supports(arch):
            targets = dict.fromkeys(name for tables in self._tables.values() for name in tables)
            raise UnsupportedError(
                f"{self.op} has no kernels for {arch.name}; it supports {', '.join(targets)}"
            )
        return [
            (schedule, tables[arch.name])
            for schedule, tables in self._tables.items()
            if arch.name in tables
        ]

    def table(self, schedule: type[SpecT], arch: Arch) -> TableT:
        """Return one schedule's table for a target that it supports."""
        return self._tables[schedule][arch.name]


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """The options of `cutegen explain`. A family makes its problem from those that apply to it."""

    m: int
    n: int
    k: int
    out: DataType
    bias: DataType | None
    accumulate: bool
    packing: str
    heads: int
    kv_heads: int
    head_dim: int
    fp8: bool
    q_len: int = 1
    latent_dim: int | None = None
    cache_format: str | None = None
    experts: int = 128
    top_k: int = 8


@dataclass(frozen=True)
class Explanation:
    """A problem with its candidates, best first."""

    problem: object
    choices: Sequence[Choice]
    eligible: Collection[Spec] | None = None  # the kernels that the op may choose; None means all
    unit: str | None = None  # what a score means, where the choices have no terms


Explainer = Callable[[ExplainOptions, Machine], Explanation]
LayerKernels = Callable[[Any, Machine], Iterable[Spec]]


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the command line and the model's survey need to know about a family of kernels.

    Attributes:
        name: The family's key in the registry.
        schedules: The family is listed only for targets that all of these support.
        catalog: Returns every schedule, tile config and element type at least once.
        samples: Returns about one kernel per schedule, for reading.
        variants: Yields every kernel that the ops can choose. It may skip kernels whose names
            cannot match the wildcard pattern that it is given.
        explain: The function behind each subject of `cutegen explain`.
        layer_kernels: For each `kind` of layer in `cutegen.model.layers`, a function that yields
            the family's kernels that such a layer can need.
    """

    name: str
    schedules: Sequence[Schedules[Any, Any]] = ()
    catalog: Callable[[Arch], Iterable[Spec]]
    samples: Callable[[Arch], Iterable[Spec]]
    variants: Callable[[Arch, str], Iterable[Spec]]
    explain: Mapping[str, Explainer] = field(default_factory=dict)
    layer_kernels: Mapping[str, LayerKernels] = field(default_factory=dict)

    def supports(self, arch: Arch) -> bool:
        return all(schedules.supports(arch) for schedules in self.schedules)


FAMILIES: dict[str, Family] = {}


def register(family: Family) -> None:
    """Add a family to the registry. Listings follow the order of registration."""
    for other in FAMILIES.values():
        if other.name == family.name:
            raise ArgumentError(f"a family named {family.name!r} is already registered")
        if taken := sorted(other.explain.keys() & family.explain.keys()):
            raise ArgumentError(f"the family {other.name!r} already explains {taken[0]!r}")
    FAMILIES[family.name] = family
