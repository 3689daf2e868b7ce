"""CuTe DSL as a second output language.

A DSL schedule is the twin of a C++ one: a subclass of its spec with another template. It has the
same fields, shared memory and arguments, so the cost models, the plans and the bindings serve both.
"""

from collections.abc import Container
from dataclasses import MISSING, dataclass, fields, replace
from functools import lru_cache
from typing import ClassVar

from cutegen._errors import UnsupportedError
from cutegen.core.arguments import Argument, Strided
from cutegen.core.choice import Choice, Chooser
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec

TARGET = "sm90"
# The ops whose kernels use no tensor core. They stay in C++ when the language is "dsl", so that an
# expert layer can run its GEMMs in the DSL. A test compares this list with the catalog's sources.
HELPER_OPS = frozenset([
    "append_index_keys", "append_kv", "append_latent", "block_mask", "block_table", "gather_latent",
    "marlin_reorder", "merge_attention", "moe_align", "moe_quantize", "moe_sum", "quantize_fp8",
    "quantize_fp4", "quantize_tokens", "rope_index_queries", "scaled_quantize", "topk_indices",
    "activate_quantize", "rms_norm", "rope_append_kv", "rope_append_latent", "router_topk",
])  # fmt: skip

_TYPE_NAMES = {
    DataType.bf16: "BFloat16",
    DataType.f16: "Float16",
    DataType.f32: "Float32",
    DataType.f64: "Float64",
    DataType.e4m3: "Float8E4M3FN",
    DataType.e5m2: "Float8E5M2",
    DataType.s8: "Int8",
    DataType.u8: "Uint8",
    DataType.s16: "Int16",
    DataType.s32: "Int32",
    DataType.u32: "Uint32",
    DataType.s64: "Int64",
}
_IMPORTED_TYPES = ("Float32", "Int32", "Int64", "Uint32")


def type_name(dtype: DataType) -> str:
    """Return an element type as a generated DSL file spells it."""
    name = _TYPE_NAMES[dtype]
    return name if name in _IMPORTED_TYPES else f"cutlass.{name}"


def parameter_bytes(argument: Argument) -> int:
    """Return the size of a kernel parameter as the binding passes it."""
    if isinstance(argument, Strided):
        return 8 * (1 + argument.rank)
    return 4 if argument.is_scalar else 128


class DslTwin:
    """A base of each DSL schedule's spec. The class's other base is the C++ schedule's."""

    language = "dsl"
    covers: ClassVar[str]  # the calls that it serves, for error messages
    # The optional fields that the template reads. Any other must have its default, so an option
    # that is added to the C++ schedule is refused here until the template has it too.
    options: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _TWINS[cls.__bases__[-1]] = cls

    @classmethod
    def takes(cls, spec: Spec) -> bool:
        """Whether the template can render this spec of the C++ schedule."""
        optional = (x for x in fields(spec) if x.default is not MISSING)
        given = {x.name for x in optional if getattr(spec, x.name) != x.default}
        return spec.arch == TARGET and given <= {"debug", *cls.options}


_TWINS: dict[type[Spec], type[DslTwin]] = {}


@lru_cache(maxsize=4096)
def twin(spec: Spec) -> Spec | None:
    """Return the same kernel in the DSL, or None if there is none."""
    schedule = _TWINS.get(type(spec))
    if schedule is None or not schedule.takes(spec):
        return None
    made = schedule(**{x.name: getattr(spec, x.name) for x in fields(spec)})
    assert isinstance(made, Spec)
    return made


def _stand_in(spec: Spec) -> Spec | None:
    return spec if spec.op in HELPER_OPS else twin(spec)


@dataclass(frozen=True)
class Usable:
    """The C++ specs that a cost model may choose when the language is "dsl"."""

    among: Container[Spec] | None = None  # the kernels that can be had, or None for all

    def __contains__(self, spec: object) -> bool:
        found = _stand_in(spec) if isinstance(spec, Spec) else None
        return found is not None and (self.among is None or found in self.among)


def translated(problem: object, choice: Choice) -> Choice:
    """Return the same launch of the DSL twin.

    Raises:
        UnsupportedError: The kernel has no twin, and is no helper either.
    """
    if found := _stand_in(choice.spec):
        return replace(choice, spec=found)
    same_op = [x for cpp, x in _TWINS.items() if cpp.op == choice.spec.op]
    covered = "; ".join(x.covers for x in same_op or _TWINS.values())
    raise UnsupportedError(
        f'language is "dsl", but no CuTe DSL kernel serves this call on {choice.spec.arch} '
        f"({problem}). The DSL covers, on {TARGET}: {covered}"
    )


def chooser(problem: object, choose: Chooser) -> Chooser:
    """Make a chooser return the twin of its own choice, or else of the best kernel that has one."""

    def choose_twin(among: Container[Spec] | None) -> Choice | None:
        choice = choose(None if among is None else Usable(among))
        if choice and choice.spec not in Usable():
            choice = choose(Usable()) or choice
        return choice and translated(problem, choice)

    return choose_twin
