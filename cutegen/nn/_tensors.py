"""The tensors of a checkpoint's folder, in one safetensors file or in several."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen.model.config import Section


class Tensors:
    """It reads a tensor when asked, so the files that hold no such one may be absent."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._opened: dict[str, Any] = {}
        if (index := folder / "model.safetensors.index.json").exists():
            listed = Section.read(index).section("weight_map")
            for name, file in listed.values.items():
                if not isinstance(file, str) or ".." in Path(file).parts or Path(file).anchor:
                    listed.refuse(name, "it must name a file in that folder")
            self._files: dict[str, str] = listed.values
        else:
            paths = [*folder.glob("model*.safetensors")] or [*folder.glob("[!.]*.safetensors")]
            if not paths:
                raise CheckpointError(f"{folder} has no .safetensors file")
            self._files = {}
            for path in sorted(paths):
                self._files |= dict.fromkeys(self._open(path.name).keys(), path.name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise CheckpointError(f"{self.folder} has no tensor {name}")
        try:
            tensor: Tensor = self._open(self._files[name]).get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"{self.folder / self._files[name]}: {error}") from error
        return tensor.to(self._device, copy=True)

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._files else None

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            try:
                self._opened[file] = safe_open(self.folder / file, "pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {self.folder / file}: {error}") from error
        return self._opened[file]
