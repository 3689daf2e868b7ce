"""Copying slices out of a safetensors file, without mapping its pages into the process."""

import ctypes
import json
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cutegen._errors import CheckpointError

_BAND_BYTES = 1 << 17  # of the file, read at once for the parts of its rows that are wanted
_LEAST_GAP_BYTES = 4096  # Copying so many takes about as long as a further system call.
_TRANSFER_BYTES = 4 << 20  # to a GPU at once
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class TensorFile:
    """A file that safetensors has validated.

    safetensors' own mapping keeps every page that was ever touched, and a shard of columns touches
    all of a tensor's. Even a mapping that is released as it goes holds about 4 MB, because a page
    fault may map a huge page.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        self._fill(memoryview(text := bytearray(length)), _LENGTH_BYTES)
        header, start = json.loads(text), _LENGTH_BYTES + length
        header.pop("__metadata__", None)
        self._starts = {name: start + entry["data_offsets"][0] for name, entry in header.items()}

    def read(self, name: str, like: Tensor, index: Sequence[slice], device: torch.device) -> Tensor:
        """Return a copy of `tensor[index]`. `like` has the whole tensor's shape and dtype."""
        stored = torch.empty(*like.shape, like.element_size(), dtype=torch.uint8, device="meta")
        source = stored[tuple(index)]
        result = torch.empty(source.shape[:-1], dtype=like.dtype, device=device)
        if result.numel() and not result.is_meta:
            target = result.view(-1).view(torch.uint8).view(source.shape)
            self._copy(target, source, self._starts[name])
        return result

    def _copy(self, target: Tensor, source: Tensor, start: int) -> None:
        """Fill a contiguous tensor. `source` has the strides and the offset from byte `start`."""
        while source.ndim > 1 and len(source) == 1:
            target, source = target[0], source[0]
        first, stride = start + int(source.storage_offset()), source.stride(0)
        width = target.numel() // len(target)
        if not target.is_cpu:
            step = max(_TRANSFER_BYTES // width, 1)
            for part, stored in zip(target.split(step), source.split(step), strict=True):
                self._copy(staged := torch.empty_like(part, device="cpu"), stored, start)
                part.copy_(staged)
        elif source.is_contiguous():
            self._fill(_memory(target), first)
        elif source[0].is_contiguous() and stride - width >= _LEAST_GAP_BYTES:
            memory = _memory(target)
            for row in range(len(source)):
                self._fill(memory[row * width : (row + 1) * width], first + row * stride)
        elif stride > _BAND_BYTES:
            for part, stored in zip(target, source, strict=True):
                self._copy(part, stored, start)
        else:
            self._copy_bands(target, source.stride(), first)

    def _copy_bands(self, target: Tensor, strides: tuple[int, ...], first: int) -> None:
        step = min(_BAND_BYTES // strides[0], len(target))
        band = target.new_empty(step * strides[0])
        memory = _memory(band)
        for row in range(0, len(target), step):
            part = target[row : row + step]
            last = sum((size - 1) * x for size, x in zip(part.shape, strides, strict=True))
            self._fill(memory[: last + 1], first + row * strides[0])
            part.copy_(band.as_strided(part.shape, strides))

    def _fill(self, memory: memoryview, offset: int) -> None:
        while len(memory):
            try:
                count = os.preadv(self._descriptor, [memory], offset)
            except OSError as error:
                raise CheckpointError(f"cannot read {self._path}: {error}") from error
            if not count:
                raise CheckpointError(f"{self._path} has become shorter since it was opened")
            memory, offset = memory[count:], offset + count


def _memory(octets: Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor on the CPU, which must outlive the result."""
    return memoryview((ctypes.c_char * octets.numel()).from_address(octets.data_ptr())).cast("B")
