"""The launches that ops of several steps are made of. Their callers have checked the arguments."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._numbers import round_up
from cutegen._settings import Settings
from cutegen.core import choice
from cutegen.core.choice import Choice, Chooser, Machine
from cutegen.core.spec import Spec
from cutegen.jit import kernels
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops import _replay as replay
from cutegen.ops._library import describe

Tensors = Mapping[str, Tensor | None]  # under the bindings' names


def _prepare(settings: Settings, make: Callable[[Machine], Any], device: int) -> Any:
    return make(kernels.machine(device, settings))


_PLANS = library.Plans(_prepare)


def launch(
    key: Any,
    tensors: Tensors,
    sizes: Mapping[str, Any],
    plan: Callable[[Machine], tuple[object, Chooser]],
) -> None:
    """The kernel takes those of the tensors that it names. `sizes` may also replace strides."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first = next(iter(given.values()))
    device = first.get_device()

    def bind(machine: Machine) -> tuple[Choice, Any, list[str]]:
        strides = {f"{name}_strides": layouts.word_strides(x) for name, x in given.items()}
        chosen, binding = kernels.choose_and_bind(*plan(machine), device, {**strides, **sizes})
        names = [x.name for x in chosen.spec.arguments if not x.is_scalar and x.name != "counters"]
        return chosen, binding, names

    whole_key = key, *sizes.values(), *map(describe, tensors.values())
    chosen, binding, names = _PLANS.get(whole_key, device, bind, device)
    if "workspace" in names:
        given["workspace"] = replay.empty(first, chosen.workspace_floats or 1, dtype=torch.float32)
    replay.launch(binding, device, [given[name] for name in names], chosen.spec.counter_words)


def only(spec: Spec, ctas: int) -> tuple[object, Chooser]:
    return spec.op, choice.only(spec, ctas)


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
    if out is not None and layouts.in_whole_vectors(out) and not library.shares_memory(out, inputs):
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
