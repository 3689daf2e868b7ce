"""Repeating an op of several launches without its checks and choices.

The first call with given shapes and settings is recorded. If its launches met only the arguments
and tensors from `empty`, later calls allocate the same and launch the same with new addresses.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cutegen._numbers import round_up
from cutegen.ops import _library as library
from cutegen.ops._checks import ALIGNMENT
from cutegen.ops._layouts import extent_bytes
from cutegen.runtime import counters

_SCRATCH_ALIGNMENT = 512


@dataclass
class _Recording:
    """It keeps every tensor alive, so that no address stands for two."""

    allocated: list[Tensor] = field(default_factory=list)
    launches: list[tuple[Any, Sequence[Tensor], int]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Script:
    """Addresses are numbered: the result, the tensor arguments, the scratch's parts, and last
    the tile counters."""

    device: int
    result: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and type
    extents: tuple[int, ...]  # of the result and the tensor arguments
    offsets: tuple[int, ...]  # of the scratch's parts
    scratch_bytes: int
    launches: tuple[tuple[Any, tuple[int, ...]], ...]
    counter_words: int  # the launches take turns with them

    def play(self, out: Tensor | None, inputs: list[int]) -> Tensor:
        if out is None:
            out = library.allocate(*self.result, self.device)
        addresses = [out.data_ptr(), *inputs]
        if self.scratch_bytes:
            scratch = library.allocate((self.scratch_bytes,), (1,), torch.uint8, self.device)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self.offsets]
        stream = library.current_stream(self.device)
        if self.counter_words:
            addresses.append(counters.address(self.device, stream, self.counter_words))
        for binding, numbers in self.launches:
            binding.launch(stream, *[addresses[number] for number in numbers])
        return out


_recording: contextvars.ContextVar[_Recording | None] = contextvars.ContextVar("ops", default=None)
_SCRIPTS: library.Plans[list[_Script]] = library.Plans(lambda settings: [])


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor that only launches will write."""
    tensor = like.new_empty(shape, dtype=dtype)
    if recording := _recording.get():
        recording.allocated.append(tensor)
    return tensor


def launch(binding: Any, device: int, tensors: Sequence[Tensor], words: int) -> None:
    """A kernel that has `words` of counters takes them last."""
    stream, addresses = library.current_stream(device), [tensor.data_ptr() for tensor in tensors]
    binding.launch(
        stream, *addresses, *([counters.address(device, stream, words)] if words else [])
    )
    if recording := _recording.get():
        recording.launches.append((binding, tensors, words))


def replayed(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function of `out`, or None, and then tensors and hashable values.

    Of an address, the function may heed only its alignment and whether `out` overlaps an input.
    """

    def call(out: Tensor | None, *arguments: Any) -> Tensor:
        key: list[Any] = [op, library.describe(out)]
        inputs, low_bits = [], 0 if out is None else out.data_ptr()
        for argument in arguments:
            if isinstance(argument, Tensor):
                key.append(library.describe(argument))
                inputs.append(address := argument.data_ptr())
                low_bits |= address
            else:
                key.append(argument)
        if low_bits % ALIGNMENT:
            return op(out, *arguments)
        scripts = _SCRIPTS.get(tuple(key), arguments[0].get_device())
        if scripts:
            if out is not None and library.overlaps(out.data_ptr(), inputs, scripts[0].extents):
                return op(out, *arguments)
            return scripts[0].play(out, inputs)
        token = _recording.set(recording := _Recording())
        try:
            result = op(out, *arguments)
        finally:
            _recording.reset(token)
        if script := _script(recording, result, [x for x in arguments if isinstance(x, Tensor)]):
            scripts.append(script)
        return result

    return call


def _script(recording: _Recording, result: Tensor, inputs: list[Tensor]) -> _Script | None:
    """None if torch had a part in the call: then a launch met a copy, or none met the result."""
    scratch = [tensor for tensor in recording.allocated if tensor is not result]
    known = [tensor.data_ptr() for tensor in (result, *inputs, *scratch)]
    launches = [(kernel, [x.data_ptr() for x in met], c) for kernel, met, c in recording.launches]
    used = {address for _, addresses, _ in launches for address in addresses}
    if len(set(known)) < len(known) or known[0] not in used or not used <= set(known):
        return None
    offsets = [0]
    for tensor in scratch:
        offsets.append(offsets[-1] + round_up(tensor.nbytes, _SCRATCH_ALIGNMENT))
    return _Script(
        result.get_device(),
        (tuple(result.shape), result.stride(), result.dtype),
        tuple(map(extent_bytes, (result, *inputs))),
        tuple(offsets[:-1]),
        offsets[-1],
        tuple((kernel, (*map(known.index, at), *[-1] * (c > 0))) for kernel, at, c in launches),
        max(words for *_, words in launches),
    )
