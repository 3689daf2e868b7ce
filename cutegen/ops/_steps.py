"""The launches that ops of several steps are made of. Their callers have checked the arguments."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen import _kernels
from cutegen._numbers import round_up
from cutegen._settings import Settings
from cutegen.emitters import choice
from cutegen.emitters.choice import Chooser, Machine
from cutegen.emitters.spec import Spec
from cutegen.ops import _library as library
from cutegen.ops import _replay as replay
from cutegen.ops._checks import ALIGNMENT
from cutegen.ops._library import describe

Tensors = Mapping[str, Tensor | None]  # in the binding's order, under its names


def _prepare(settings: Settings, make: Callable[[Machine], Any], device: int) -> Any:
    return make(_kernels.machine(device, settings))


_PLANS = library.Plans(_prepare)


def launch(
    key: Any,
    tensors: Tensors,
    sizes: Mapping[str, Any],
    plan: Callable[[Machine], tuple[object, Chooser]],
    counted: bool = False,
) -> None:
    """`sizes` may also replace strides. A kernel that is `counted` takes tile counters last."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    device = next(iter(given.values())).get_device()

    def bind(machine: Machine) -> Any:
        strides = {f"{name}_strides": _strides(name, tensor) for name, tensor in given.items()}
        return _kernels.bind(*plan(machine), device, {**strides, **sizes})

    whole_key = key, *sizes.values(), *map(describe, tensors.values())
    binding = _PLANS.get(whole_key, bind, device)
    replay.launch(binding, device, list(given.values()), counted)


def _strides(name: str, tensor: Tensor) -> tuple[int, ...]:
    if tensor.dtype == torch.int64:  # the kernels read an index's low word
        return tuple(2 * stride for stride in tensor.stride())
    if name == "channel_scale" and tensor.shape[1] == 1:  # one pair serves all channels
        return tensor.stride(0), 0, tensor.stride(2)
    return tensor.stride()[: 2 if name == "visits" else 3]


def only(spec: Spec, ctas: int) -> tuple[object, Chooser]:
    return spec.op, choice.only(spec, ctas)


def in_vectors(matrix: Tensor) -> bool:
    """Whether a 16-bit matrix's rows can be moved 16 bytes at a time."""
    columns, (row_stride, stride) = matrix.shape[1], matrix.stride()
    return stride == 1 and columns % 8 == row_stride % 8 == matrix.data_ptr() % ALIGNMENT == 0


def delivering(
    out: Tensor | None,
    like: Tensor,
    shape: tuple[int, int],
    inputs: tuple[Tensor | None, ...],
    write: Callable[[Tensor], Any],
    partly: bool = False,
) -> Tensor:
    """Run `write` on a matrix that is in vectors: `out` itself where that is safe.

    `partly` says that it leaves some rows alone, which keep `out`'s values or else are zero.
    """
    rows, n = shape
    if out is not None and in_vectors(out) and not library.shares_memory(out, inputs):
        if rows:
            write(out)
        return out
    padded = (like.new_zeros if partly else partial(replay.empty, like))(rows, round_up(n, 8))
    if partly and out is not None:
        padded[:, :n] = out
    if rows:
        write(padded)
    if out is not None:
        return out.copy_(padded[:, :n])
    return like.new_empty(shape).copy_(padded[:, :n]) if n % 8 else padded
