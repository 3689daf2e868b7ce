"""Making transformers refuse to save a model that holds packed layers.

`save_pretrained` would write the packed tensors under a config that describes float layers, and no
loader could read the folder. It has no hook that runs before it writes, and a layer does not know
which models hold it, so the check wraps the methods of transformers' base class. A model without
packed layers saves as it always does.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from cutegen._errors import UnsupportedError

_guarded: set[type] = set()


def guard(packed_layer: type) -> None:
    """Install the check once, if the process has imported transformers' models."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and base not in _guarded:
        _guarded.add(base)
        # push_to_hub creates the repository before it calls save_pretrained.
        for name in ("save_pretrained", "push_to_hub"):
            setattr(base, name, _checked(getattr(base, name), packed_layer))


def _checked(save: Callable[..., Any], packed_layer: type) -> Callable[..., Any]:
    @functools.wraps(save)
    def checked(model: Any, *arguments: Any, **options: Any) -> Any:
        ours = (x for x in model.named_modules() if isinstance(x[1], packed_layer))
        packed = [name for name, layer in ours if layer._has_packed_state]
        if (state := options.get("state_dict")) is not None:  # The caller may have kept floats.
            packed = packed if any(key.endswith("header") for key in state) else []
        if packed:
            raise UnsupportedError(
                f"{save.__name__} cannot write cutegen's packed layers, such as {packed[0]}, in a "
                "form that loads again. Keep the original checkpoint, and convert it as it loads "
                "with cutegen.nn.from_pretrained or replace_layers. To keep these tensors, save "
                "model.state_dict() with torch.save, and give it to load_state_dict of a model "
                "that was converted in the same way"
            )
        return save(model, *arguments, **options)

    return checked
