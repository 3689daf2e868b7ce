"""Copying slices out of a safetensors file, without keeping its pages in the process."""

import json
import mmap
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_BAND_BYTES = 1 << 20
_HUGE_PAGE_BYTES = 1 << 21  # A page fault may map this much around the address.
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class MappedFile:
    """A file that safetensors has validated.

    safetensors' own mapping keeps every page that was ever touched. A shard of columns touches
    all of a tensor's pages, so the whole layer would count toward each rank's resident memory.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = _LENGTH_BYTES + int.from_bytes(self._map[:_LENGTH_BYTES], "little")
        header = json.loads(self._map[_LENGTH_BYTES:start])
        header.pop("__metadata__", None)
        self._starts = {name: start + entry["data_offsets"][0] for name, entry in header.items()}
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)

    def read(self, name: str, like: Tensor, index: Sequence[slice], device: torch.device) -> Tensor:
        """Return a copy of `tensor[index]`. `like` has the whole tensor's shape and dtype."""
        stored = self._bytes.narrow(0, self._starts[name], like.nbytes)
        source = stored.view(*like.shape, like.element_size())[tuple(index)]
        result = torch.empty(source.shape[:-1], dtype=like.dtype, device=device)
        if result.numel():
            self._copy(result.view(-1).view(torch.uint8).view(source.shape), source)
        return result

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Copy a band of the file at a time, and hand each band's pages back to the page cache."""
        while source.ndim > 1 and len(source) == 1:
            target, source = target[0], source[0]
        step = max(_BAND_BYTES // source.stride(0), 1)
        for row in range(0, len(source), step):
            band = source[row : row + step]
            target[row : row + step] = band
            start = int(band.storage_offset())
            before = start % _HUGE_PAGE_BYTES
            length = before + len(band) * band.stride(0) + _HUGE_PAGE_BYTES
            self._map.madvise(mmap.MADV_DONTNEED, start - before, length)
