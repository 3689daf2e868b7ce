"""The tensors of a checkpoint's folder, in one safetensors file or in several."""

import bisect
import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen.model.config import Section
from cutegen.nn._tensor_file import TensorFile

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")
_WIDE_FLOATS = "F16", "BF16", "F32", "F64"


class Tensors:
    """The tensors by name. Values are read on demand, so with an index other files may be absent.

    A tensor that two files hold, or on which the index and the files disagree, is refused when it
    is read. It still counts as stored, so no caller takes it for an optional tensor left out.
    """

    def __init__(self, config: Section, device: torch.device) -> None:
        self.folder, self.device = config.path.parent, device
        self._opened: dict[str, Any] = {}
        self._readers: dict[str, TensorFile] = {}
        self._dtypes: dict[str, torch.dtype] = {}  # by safetensors' name
        self._outlines: dict[str, Tensor] = {}
        self._holders = defaultdict[str, list[str]](list)  # the files whose headers have a name
        if (adapter := self.folder / "adapter_config.json").exists():
            raise CheckpointError(f"{adapter} adds an adapter; merge it into the weights first")
        self._index: dict[str, str] | None = None
        named = (
            _file_name(config, "transformers_weights") if config.has("transformers_weights") else ""
        )
        if named.endswith(".json") or (not named and (self.folder / INDEX_FILE).exists()):
            listed = Section.read(self.folder / (named or INDEX_FILE)).section("weight_map")
            self._index = {name: _file_name(listed, name) for name in listed.values}
            for file in self._files_beside(set(self._index.values())):
                with contextlib.suppress(CheckpointError):  # raised again for its own tensors
                    self._scan(file)
        else:
            for file in [named] if named else self._unlisted_files():
                self._scan(file)
        self._names = sorted({*self._holders, *(self._index or ())})

    def __contains__(self, name: object) -> bool:
        return name in self._holders or name in (self._index or ())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, ())

    def read(self, name: str, index: Sequence[slice]) -> Tensor:
        """Return a copy of `tensor[index]` on the device, and read nothing else of it."""
        outline = self.outline(name)
        return self._readers[self._file_of(name)].read(name, outline, index, self.device)

    def outline(self, name: str) -> Tensor:
        """Return a tensor on the meta device, with a stored one's shape and dtype."""
        if name not in self._outlines:
            file = self._file_of(name)
            try:
                header = self._open(file).get_slice(name)
                code, shape = header.get_dtype(), header.get_shape()
                if code not in self._dtypes:  # Asking maps some of the tensor, so ask only once.
                    self._dtypes[code] = self._open(file).get_tensor(name).dtype
            except SafetensorError as error:
                raise CheckpointError(f"{self.folder / file}: {error}") from error
            if code == "F4" and shape:  # The header counts the codes, and torch counts their pairs.
                shape[-1] //= 2
            self._outlines[name] = _outline(tuple(shape), self._dtypes[code])
        return self._outlines[name]

    def starting_with(self, prefix: str) -> list[str]:
        start = bisect.bisect_left(self._names, prefix)
        return self._names[start : bisect.bisect_left(self._names, prefix + "\U0010ffff", start)]

    def shape(self, name: str) -> list[int]:
        return list(self._open(self._file_of(name)).get_slice(name).get_shape())

    def holds_codes(self, name: str) -> bool:
        """Whether a file's header lists this tensor with an integer or 8-bit dtype."""
        headers = (self._open(file).get_slice(name) for file in self._holders.get(name, ()))
        return any(header.get_dtype() not in _WIDE_FLOATS for header in headers)

    def _file_of(self, name: str) -> str:
        if name not in self:
            raise CheckpointError(f"{self.folder} has no tensor {name}")
        holders = self._holders.get(name, [])
        if len(holders) > 1:
            raise CheckpointError(f"{self.folder} has {name} twice, in {' and '.join(holders)}")
        if self._index is None:
            return holders[0]
        if name not in self._index:
            raise CheckpointError(f"{self.folder}: the index lacks {name}, which {holders[0]} has")
        self._open(file := self._index[name])
        if holders != [file]:
            raise CheckpointError(f"{self.folder}: the index puts {name} in {file}, which lacks it")
        return file

    def _files_beside(self, listed: Collection[str]) -> list[str]:
        """Return the index's files and those that could contradict it.

        Those are the other shards of the same series, and model.safetensors, which transformers
        would read in place of the index.
        """
        series = {x.group("stem", "total") for x in map(_SHARD.fullmatch, listed) if x}
        files = set(listed)
        for path in self.folder.glob("*.safetensors"):
            shard = _SHARD.fullmatch(path.name)
            if path.name == SINGLE_FILE or (shard and shard.group("stem", "total") in series):
                files.add(path.name)
        return sorted(files)

    def _unlisted_files(self) -> list[str]:
        """Return the files of a folder without an index.

        Nothing says what a missing shard held, so all must be there.
        """
        paths = [*self.folder.glob("model*.safetensors")]
        files = sorted(path.name for path in paths or self.folder.glob("[!.]*.safetensors"))
        if not files:
            raise CheckpointError(f"{self.folder} has no .safetensors file")
        series = defaultdict[tuple[str, int], set[int]](set)
        for shard in filter(None, map(_SHARD.fullmatch, files)):
            series[shard["stem"], int(shard["total"])].add(int(shard["number"]))
        for (stem, total), numbers in series.items():
            first = 0 if 0 in numbers else 1
            for number in range(first, first + total):
                if number not in numbers:
                    raise CheckpointError(
                        f"{self.folder} lacks shard {number} of {total} of {stem}"
                    )
        return files

    def _scan(self, file: str) -> None:
        for name in self._open(file).keys():  # noqa: SIM118 - it is not a dict
            self._holders[name].append(file)

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            try:
                opened = safe_open(self.folder / file, "pt")
                self._readers[file], self._opened[file] = TensorFile(self.folder / file), opened
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {self.folder / file}: {error}") from error
        return self._opened[file]


@cache
def _outline(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _file_name(section: Section, key: str) -> str:
    file = section.values[key]
    if not isinstance(file, str) or ".." in (path := Path(file)).parts or path.anchor:
        section.refuse(key, "it must name a file in that folder")
    return path.as_posix()
