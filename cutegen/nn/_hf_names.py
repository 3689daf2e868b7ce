"""Mapping a checkpoint's older tensor names to the model's, by transformers' renaming rules."""

import re
from typing import Any

from cutegen._errors import CheckpointError
from cutegen.nn._hf_attention import NAME, transformers
from cutegen.nn._tensors import Tensors

# Where a multimodal checkpoint has its text model, as published and as transformers has held it.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)*")


def classes_of(module: object) -> list[str]:
    """Return the class names by which a quantization config can select a module."""
    return [each.__name__ for each in type(module).__mro__]


class StoredNames:
    """What a checkpoint calls a model's tensors and layers."""

    def __init__(self, model: Any, stored: Tensors) -> None:
        rules = transformers("conversion_mapping").get_model_conversion_mapping(model)
        renaming = transformers("core_model_loading").WeightRenaming
        self._renamings = [rule for rule in rules if isinstance(rule, renaming)]
        self._is_text_only = not any("language_model" in x for x, _ in model.named_modules())
        self._tensors = {self.renamed(name): name for name in stored}
        # A rule may name a layer by its weight, which a quantized layer or a list of experts lacks.
        layers = {name[:end] for name in stored for end, x in enumerate(name) if x == "."}
        self._layers = {
            self.renamed(f"{name}.weight").removesuffix(".weight"): name for name in sorted(layers)
        }
        others = [rule for rule in rules if not isinstance(rule, renaming)]
        for name in (x for x in self._tensors if ".experts." not in x):  # we stack those ourselves
            if any(rule.rename_source_key(name)[1] for rule in others):
                raise CheckpointError(
                    f"{stored.folder}: transformers rearranges {self._tensors[name]} as it loads, "
                    f'so load the model with it and attn_implementation="{NAME}", and call '
                    "cutegen.nn.replace_layers"
                )

    def tensor(self, name: str) -> str:
        return self._tensors.get(name, name)

    def layer(self, name: str) -> str:
        return self._layers.get(name, name)

    def renamed(self, name: str) -> str:
        """Return the model's name for a stored name."""
        for rule in self._renamings:
            name = rule.rename_source_key(name)[0]
        if self._is_text_only and (prefix := _TEXT_MODEL.match(name)):
            name = name[prefix.end() :]
            return name if name.startswith("lm_head.") else f"model.{name}"
        return name
