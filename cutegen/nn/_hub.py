"""Finding a model's folder: on the disk, or in Hugging Face's cache, which it fills as needed."""

import glob
import importlib
import os
import re
from pathlib import Path
from typing import Any

from cutegen._errors import ArgumentError, CheckpointError
from cutegen.model.config import Section
from cutegen.nn._hf_attention import transformers
from cutegen.nn._tensors import INDEX_FILE, SINGLE_FILE

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SETTINGS = [
    "config.json", "generation_config.json", "adapter_config.json", "quant*_config.json",
    "hf_quant_config.json", INDEX_FILE,
]  # fmt: skip


def folder_of(place: str | os.PathLike[str], revision: str | None, **options: Any) -> Path:
    """Return a local folder, or download a Hub repository. `options` go to `snapshot_download`."""
    if not isinstance(place, str) or not _HUB_ID.fullmatch(place) or Path(place).exists():
        if revision is not None:
            raise ArgumentError(
                f"revision is {revision!r}, but {place} is a local path; only a Hub id has one"
            )
        return Path(place)
    transformers()  # It brings huggingface_hub, and says how to install both.
    hub = importlib.import_module("huggingface_hub")

    def download(patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(
                hub.snapshot_download(place, revision=revision, allow_patterns=patterns, **options)
            )
        except (OSError, hub.errors.HFValidationError) as error:
            raise CheckpointError(
                f"{place} is no local folder, and Hugging Face's Hub did not give it: {error}"
            ) from error

    folder = download(_SETTINGS, revision)
    commit = folder.name  # A branch could move between the downloads.
    named = Section.read(folder / "config.json").values.get("transformers_weights")
    index = folder / INDEX_FILE
    if isinstance(named, str):
        index = download([glob.escape(named)], commit) / named
    if index.suffix == ".json" and index.exists():
        # Repositories also hold other copies of the weights, such as consolidated.safetensors.
        files = {str(x) for x in Section.read(index).section("weight_map").values.values()}
        download([SINGLE_FILE, *map(glob.escape, sorted(files))], commit)
    elif named is None and not any(
        download(["model*.safetensors"], commit).glob("model*.safetensors")
    ):
        download(["*.safetensors"], commit)
    return folder
