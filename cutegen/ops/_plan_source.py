"""Writing a plan as the body of a Python function, which allocates its buffers and launches."""

from typing import Any

import torch
from torch import Tensor

from cutegen.core.arguments import Float32, Int32, parameters
from cutegen.core.plan import Counters, Elementwise, Launch, padded_bytes
from cutegen.core.symbolic import code_of
from cutegen.core.tensors import TensorInfo
from cutegen.jit import kernels
from cutegen.ops import _library as library
from cutegen.ops._signature import DATA_TYPES, PlannedCall
from cutegen.runtime import counters

_TORCH_DTYPES = {ours: theirs for theirs, ours in DATA_TYPES.items() if theirs != torch.bool}
_ELEMENTWISE = {
    "copy": Tensor.copy_,
    "fill": Tensor.fill_,
    "add": Tensor.add_,
    "logaddexp": lambda out, left, right: torch.logaddexp(left, right, out=out),
}


class PlanSource:
    """`lines` refer to `objects`, to `_stream`, to the op's arguments and to the trace's symbols.

    All kernels are loaded here, so a plan that cannot run raises before its first launch.
    """

    def __init__(self, call: PlannedCall, device: int) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._device = device
        self._buffers = {**call.tensors, **{x.buffer: x for x in call.plan.temporaries}}
        plan = call.plan
        for name, dtype in call.outputs.items():
            if dtype is not None and call.tensors[name].address is None:
                self._allocate(call.tensors[name])
        # torch needs a tensor of its own for a buffer. The others share one allocation.
        steps = [step for step in plan.steps if isinstance(step, Elementwise)]
        seen = {
            x.buffer for s in steps for x in (s.target, *s.sources) if isinstance(x, TensorInfo)
        }
        for temporary in plan.temporaries:
            if temporary.buffer in seen:
                self._allocate(temporary)
        self._allocate_together([x for x in plan.temporaries if x.buffer not in seen])
        for words in {launch.spec.counter_words for launch in plan.launches} - {0}:
            address = self._call(counters.address, str(device), "_stream", str(words))
            self.lines.append(f"_counters_{words} = {address}")

        indent = ""
        if any(launch.overlaps_previous for launch in plan.launches):
            self.lines.append(f"with {self._call(counters.turn, str(device), '_stream')}:")
            indent = "    "
        for step in plan.steps:
            line = self._launch(step) if isinstance(step, Launch) else self._elementwise(step)
            self.lines.append(indent + line)
        results = ("None" if dtype is None else name for name, dtype in call.outputs.items())
        self.lines.append(f"return ({''.join(f'{x}, ' for x in results)})")

    def _name(self, value: Any) -> str:
        name = f"_object_{len(self.objects)}"
        self.objects[name] = value
        return name

    def _call(self, function: Any, *arguments: str) -> str:
        return f"{self._name(function)}({', '.join(arguments)})"

    def _allocate(self, tensor: TensorInfo) -> None:
        self._allocate_as(tensor.buffer, tensor.shape, tensor.strides, _TORCH_DTYPES[tensor.dtype])

    def _allocate_as(self, name: str, shape: Any, strides: Any, dtype: torch.dtype) -> None:
        geometry = code_of(shape), code_of(strides), self._name(dtype), str(self._device)
        self.lines.append(f"{name} = {self._call(library.allocate, *geometry)}")
        self.lines.append(f"{name}_address = {name}.data_ptr()")

    def _allocate_together(self, temporaries: list[TensorInfo]) -> None:
        if not temporaries:
            return
        self.lines.append("_end_0 = 0")
        for i, temporary in enumerate(temporaries):
            self.lines.append(f"_end_{i + 1} = _end_{i} + {code_of(padded_bytes(temporary))}")
        geometry = f"(_end_{len(temporaries)},)", "(1,)", self._name(torch.uint8), str(self._device)
        self.lines.append(f"_workspace = {self._call(library.allocate, *geometry)}")
        self.lines.append("_start = _workspace.data_ptr()")
        self.lines += [f"{x.buffer}_address = _start + _end_{i}" for i, x in enumerate(temporaries)]

    def _launch(self, step: Launch) -> str:
        """Pass the binding's arguments by position, in the order of the spec's declarations."""
        values = dict(step.values)
        codes = [code_of(values["ctas"]), code_of(values["cluster_ctas"])]
        for argument in step.spec.arguments:
            name = argument.name
            if isinstance(argument, Int32 | Float32):
                codes.append(code_of(values[name]))
            elif names := parameters(argument):
                tensor = step.tensors[name]
                if isinstance(tensor, TensorInfo):
                    offset = tensor.offset * tensor.element_bytes
                    address = f"{tensor.buffer}_address + {code_of(offset)}".removesuffix(" + 0")
                    values |= {f"{name}_shape": tensor.shape, f"{name}_strides": tensor.strides}
                elif isinstance(tensor, Counters):
                    address, values[f"{name}_strides"] = (
                        f"_counters_{step.spec.counter_words}",
                        (1,),
                    )
                else:
                    address, values[f"{name}_strides"] = "0", (0,) * getattr(argument, "rank", 0)
                codes += [address, *(code_of(tuple(values[x])) for x in names[1:])]
        return self._call(kernels.bind(step.spec, self._device).launch, "_stream", *codes)

    def _elementwise(self, step: Elementwise) -> str:
        operands = (
            self._view(x) if isinstance(x, TensorInfo) else self._name(x)
            for x in (step.target, *step.sources)
        )
        return self._call(_ELEMENTWISE[step.operation], *operands)

    def _view(self, tensor: TensorInfo) -> str:
        name = tensor.buffer
        if tensor is self._buffers[name]:
            return name
        offset = f"{name}.storage_offset() + {code_of(tensor.offset)}"
        return f"{name}.as_strided({code_of(tensor.shape)}, {code_of(tensor.strides)}, {offset})"
