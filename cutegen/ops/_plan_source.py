"""Writing a plan as the body of a Python function, which allocates its buffers and launches."""

import itertools
from typing import Any

import torch
from torch import Tensor

from cutegen.core.arguments import AtomMap, Float32, Int32, Strided, TensorMap, parameters
from cutegen.core.plan import Counters, Elementwise, Launch, padded_bytes
from cutegen.core.symbolic import code_of
from cutegen.core.tensors import TensorInfo
from cutegen.jit import kernels
from cutegen.ops import _library as library
from cutegen.ops._signature import TORCH_DTYPES, PlannedCall
from cutegen.runtime import counters

_ELEMENTWISE = {
    "copy": Tensor.copy_,
    "fill": Tensor.fill_,
    "add": Tensor.add_,
    "logaddexp": lambda out, left, right: torch.logaddexp(left, right, out=out),
}


class PlanSource:
    """`lines` refer to `objects`, `_stream`, `_context`, the op's arguments and the trace's names.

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
        if any(launch.spec.counter_words for launch in plan.launches):
            slots = self._call(counters.of, str(device), "_stream", "_context")
            self.lines.append(f"_counters = {slots}")

        indent = ""
        if any(launch.overlaps_previous for launch in plan.launches):
            self.lines.append("with _counters.turn:")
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
        self._allocate_as(tensor.buffer, tensor.shape, tensor.strides, TORCH_DTYPES[tensor.dtype])

    def _allocate_as(self, name: str, shape: Any, strides: Any, dtype: torch.dtype) -> None:
        geometry = code_of(shape), code_of(strides), self._name(dtype), str(self._device)
        self.lines.append(f"{name} = {self._call(library.allocate, *geometry)}")
        self.lines.append(f"{name}_address = {name}.data_ptr()")

    def _allocate_together(self, temporaries: list[TensorInfo]) -> None:
        if not temporaries:
            return
        *starts, end = itertools.accumulate(map(padded_bytes, temporaries), initial=0)
        self._allocate_as("_workspace", (end,), (1,), torch.uint8)
        for temporary, start in zip(temporaries, starts, strict=True):
            self.lines.append(f"{temporary.buffer}_address = _workspace_address + {code_of(start)}")

    def _launch(self, step: Launch) -> str:
        """Pass the binding's arguments by position, in the order of the spec's declarations."""
        codes = [code_of(step.values["ctas"]), code_of(step.values["cluster_ctas"])]
        for argument in step.spec.arguments:
            if isinstance(argument, Int32 | Float32):
                codes.append(code_of(step.values[argument.name]))
            elif parameters(argument):
                codes += self._tensor_codes(step, argument)
        launch = kernels.bind(step.spec, self._device).launch
        return self._call(launch, "_stream", "_context", *codes)

    def _tensor_codes(self, step: Launch, argument: TensorMap | AtomMap | Strided) -> list[str]:
        tensor = step.tensors[argument.name]
        if isinstance(tensor, Counters):
            return [f"_counters[{step.spec.counter_words}]", "1"]
        if not isinstance(tensor, TensorInfo):
            return ["0"] * len(parameters(argument))
        offset = tensor.offset * tensor.element_bytes
        address = f"{tensor.buffer}_address + {code_of(offset)}".removesuffix(" + 0")
        if isinstance(argument, Strided):
            return [address, *map(code_of, tensor.strides)]
        box = [tuple(step.values[f"{argument.name}_box"])] if isinstance(argument, AtomMap) else []
        return [address, *map(code_of, (tensor.shape, tensor.strides, *box))]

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
