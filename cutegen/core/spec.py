"""What every kernel's spec has in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from cutegen import archs
from cutegen._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from cutegen._numbers import as_int
from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, parameters
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Roles
from cutegen.core.smem import Region, SharedPlan
from cutegen.core.tmem import TmemPlan


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """Everything that decides one kernel's source. An instance is always legal."""

    op: ClassVar[str]
    template: ClassVar[str]  # a path under cutegen/templates, or a name for `template_text`
    template_text: ClassVar[str | None] = None  # lets a family outside the package bring its own
    needs: ClassVar[tuple[Feature, ...]] = ()
    opt_in: ClassVar[Feature | None] = None  # the feature that makes this a native schedule
    language: ClassVar[str] = "cpp"  # or "dsl", for a twin from core/dsl.py

    arch: str
    debug: bool = field(default=False)  # every barrier wait has a timeout

    def __post_init__(self) -> None:
        for member in fields(self):
            value = getattr(self, member.name)
            if member.type is int:
                object.__setattr__(self, member.name, as_int(member.name, value, minimum=1))
            elif member.type is bool and not isinstance(value, bool):
                raise ArgumentTypeError(f"{member.name} is {value!r}; it must be True or False")
        target = self.target
        object.__setattr__(self, "arch", target.name)
        needs, has = self.needs, target.features
        if self.opt_in:
            needs, has = (self.opt_in, *needs), has | target.opt_in
        if missing := [x.value for x in needs if x not in has]:
            raise UnsupportedError(f"{self.template} needs {missing[0]}, which {self.arch} lacks")
        self._validate()
        self.shared.require_within(target.shared_bytes, target.name)
        self.tmem.require_fits()

    @cached_property
    def name(self) -> str:
        """The kernel's name. Specs that share a name render the same source."""
        words = [self.op, self.arch, *self._name_words(), *(["debug"] if self.debug else [])]
        return "_".join(words if self.language == "cpp" else [*words, self.language])

    @property
    def schedule_name(self) -> str:
        """The unit that `cutegen check` passes and times, such as `blockwise_gemm/split_k`.

        A class whose instances serve different sizes in different ways adds a word for each way.
        """
        return f"{self.op}/{self.template.rpartition('/')[2].partition('.')[0]}"

    @property
    def entry_point(self) -> str:
        """The kernel's symbol in its cubin. The DSL numbers the kernels of a launch function."""
        return self.name if self.language == "cpp" else f"{self.name}_0"

    @property
    def target(self) -> archs.Arch:
        return archs.get(self.arch)

    @property
    def counter_words(self) -> int:
        """The number of 32-bit words in the kernel's `counters` argument."""
        return 0

    @cached_property
    def shared(self) -> SharedPlan:
        return SharedPlan.of(self._regions())

    @property
    def tmem(self) -> TmemPlan:
        """The plan of tensor memory, which is empty unless the kernel uses tcgen05."""
        return TmemPlan(())

    @cached_property
    def launch_parameters(self) -> frozenset[str]:
        """The names of the grid's and the arguments' values in the binding's `launch`."""
        names = (name for argument in self.arguments for name in parameters(argument))
        return frozenset(["ctas", "cluster_ctas", *names])

    def settings(self) -> dict[str, Any]:
        """Return the fields as text, for a generated file's banner."""
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        return {
            k: short_name(v) if isinstance(v, DataType) else str(v).replace(" ", "")
            for k, v in values.items()
        }

    def _require_among(self, **allowed: Sequence[object]) -> None:
        for name, values in allowed.items():
            value = getattr(self, name)
            require(value in values, f"{name} is {value}; it must be one of {tuple(values)}")

    @property
    @abstractmethod
    def roles(self) -> Roles: ...

    @property
    @abstractmethod
    def arguments(self) -> tuple[Argument, ...]: ...

    @abstractmethod
    def _validate(self) -> None: ...

    @abstractmethod
    def _name_words(self) -> list[str]: ...

    @abstractmethod
    def _regions(self) -> list[Region]: ...


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


S = TypeVar("S", bound=Spec)


def with_max_stages(spec: S, pipeline: Pipeline, budget: int) -> S:
    """Return the spec with as many stages of `pipeline` as fit in `budget` bytes."""
    stage_bytes = (pipeline.nbytes + sum(b.nbytes for b in pipeline.buffers)) // pipeline.stages
    padding = 16  # between regions, at most
    more = max(budget - spec.shared.nbytes - padding, 0) // stage_bytes
    changes: dict[str, Any] = {"stages": pipeline.stages + more}
    return replace(spec, **changes)


def may_name(pattern: str, start: str) -> bool:
    """Whether a wildcard pattern could match a name that begins with `start`."""
    fixed = re.split(r"[*?\[]", pattern)[0]
    return start.startswith(fixed) or fixed.startswith(start)
