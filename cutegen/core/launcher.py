"""Rendering a kernel's C++ launcher.

The part that packs the arguments and launches follows from the spec's argument list, as the Python
binding does. The part that checks a caller's tensors and works out those arguments is the op's
template under templates/launchers/, which takes its constants from the op's emitter.
"""

import importlib
import re
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any, NamedTuple

from cutegen._errors import UnsupportedError
from cutegen.core.dtypes import DataType
from cutegen.core.expr import EPILOGUE, Functor, Kind
from cutegen.core.plan import argument_names
from cutegen.core.render import TEMPLATE_DIR, _environment
from cutegen.core.spec import Spec

# They come from CUDA's own headers, so that a launcher compiles without CUTLASS and without nvcc.
_ELEMENTS = {
    DataType.bf16: "__nv_bfloat16",
    DataType.f16: "__half",
    DataType.f32: "float",
    DataType.e4m3: "__nv_fp8_e4m3",
    DataType.s8: "int8_t",
    DataType.u8: "uint8_t",
    DataType.u16: "uint16_t",
    DataType.s32: "int32_t",
    DataType.u32: "uint32_t",
    DataType.s64: "int64_t",
}
_ASSIGNMENT = re.compile(r"^ *p\.(\w+) = .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Field:
    """A member of a launcher's `Arguments`."""

    name: str
    type: str
    about: str
    form: str | None = None  # a tensor's dimensions, as in "[M, K]"; an option has none
    default: str | None = None
    is_optional: bool = False
    is_written: bool = False
    in_place: bool = False  # an input that may also be given as an output
    may_interleave: bool = False  # an output that may alternate in memory with another such


class Launcher:
    """Collects what a template declares. Each method returns "", so a template can print it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.fields: list[Field] = []

    def input(self, name: str, dtype: Any, form: str, about: str = "", **flags: bool) -> str:
        """Declare a tensor. `dtype` is a `DataType`, or the spelling of any other element."""
        return self._tensor(
            name, f"Tensor<const {_ELEMENTS.get(dtype, dtype)}>", form, about, flags
        )

    def output(self, name: str, dtype: Any, form: str, about: str = "", **flags: bool) -> str:
        kind = f"Tensor<{_ELEMENTS.get(dtype, dtype)}>"
        return self._tensor(name, kind, form, about, flags | {"is_written": True})

    def indices(self, name: str, form: str, about: str = "", **flags: bool) -> str:
        return self._tensor(name, "Indices", form, about, flags)

    def option(self, name: str, kind: str, default: str | None, about: str) -> str:
        self.fields.append(Field(name, kind, about, default=default))
        return ""

    def _tensor(self, name: str, kind: str, form: str, about: str, flags: dict[str, Any]) -> str:
        self.fields.append(Field(name, kind, about, form, **flags))
        return ""

    def has(self, name: str) -> bool:
        """Whether the kernel has this argument."""
        return any(name in names for names in argument_names(self.spec))

    def taken(self, code: str) -> str:
        """Drop each line `p.name = ...` whose parameter only the op's other kernels have."""
        return _ASSIGNMENT.sub(lambda line: line[0] if self.has(line[1]) else "", code)

    def function_parameters(self) -> list[tuple[str, Kind]]:
        """Declare the extra arguments of the user's functions, and return their names and kinds."""
        found = []
        values = (getattr(self.spec, member.name) for member in fields(self.spec))
        for functor in (x for x in values if isinstance(x, Functor)):
            for parameter, kind in functor.parameters:
                name = functor.argument_name(parameter)
                about = f"the {functor.hook.name}'s {parameter}"
                if kind.rank is None:
                    number = {"float": "double", "int": "int64_t", "bool": "bool"}[kind.type]
                    self.option(name, f"std::optional<{number}>", None, f"{about}; required")
                elif kind.dtype == DataType.s32 and not kind.unit_stride:
                    self.indices(name, f"of rank {kind.rank}", about)
                else:
                    element = "bool" if kind.is_bool else kind.dtype
                    in_place = functor.hook is EPILOGUE and functor.reads_own_element(parameter)
                    self.input(name, element, f"of rank {kind.rank}", about, in_place=in_place)
                found.append((name, kind))
        return found


def _emitter(name: str) -> ModuleType:
    return importlib.import_module(f"cutegen.emitters.{name}")


class Header(NamedTuple):
    text: str
    fields: list[Field]


def render_launcher(spec: Spec) -> Header:
    """Return a kernel's header. It is refused unless it sets every argument of the kernel."""
    template, launcher = f"launchers/{spec.op}.h.j2", Launcher(spec)
    if not (TEMPLATE_DIR / template).exists():
        raise UnsupportedError(f"{spec.op} has no C++ launcher")
    names = {"spec": spec, "it": launcher, "emitter": _emitter, "DataType": DataType}
    text = _environment().get_template(template).render(names)
    assigned = {"counters", "cluster_ctas", *re.findall(r"\bp\.(\w+) = ", text)}
    if missing := sorted(set.union(*argument_names(spec)) - assigned):
        raise UnsupportedError(f"the C++ launcher of {spec.name} sets no {', '.join(missing)}")
    return Header(text, launcher.fields)
