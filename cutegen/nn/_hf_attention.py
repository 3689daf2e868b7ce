"""attn_implementation="cutegen", for transformers."""

import importlib
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.ops import attention

NAME = "cutegen"
_BAND = "cutegen_band"  # an attribute of a padding mask: the window, and whether anything is padded


def transformers(module: str = "") -> Any:
    try:
        package = importlib.import_module("transformers")
    except ImportError as error:
        raise UnsupportedError(f"{error}; run: pip install 'transformers>=5.17'") from error
    return importlib.import_module(f"transformers.{module}") if module else package


def register_attention() -> None:
    """Let transformers take `attn_implementation="cutegen"`."""
    complete = transformers("masking_utils").sdpa_mask
    is_foreign = torch.compiler.assume_constant_result(_has_own_attention)

    def mask(**arguments: Any) -> Tensor | None:
        if is_foreign(kind := getattr(arguments.get("config"), "model_type", "")):
            raise _refusal(kind)
        if _is_band(**arguments):
            return _padding(**arguments)
        made: Tensor | None = complete(**arguments | {"allow_is_causal_skip": False})
        return made

    transformers().AttentionInterface.register(NAME, _attend)
    transformers().AttentionMaskInterface.register(NAME, mask)


def check_attention(model_type: str) -> None:
    if _has_own_attention(model_type):
        raise _refusal(model_type)


def _has_own_attention(model_type: str) -> bool:
    """transformers gives such a model our masks all the same, and it would misread them."""
    library = transformers()
    if model_type not in library.CONFIG_MAPPING:
        return False
    config = library.CONFIG_MAPPING[model_type]
    for models in (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_MAPPING):
        if isinstance(model := models.get(config, None), type):
            is_open = getattr(model, "_can_set_attn_implementation", lambda: True)()
            return not is_open or _is_eager_only(model)
    return False


def _is_eager_only(model: type) -> bool:
    """Its code may add to the mask as if it held floats, or leave out whether it is causal."""
    attends = hasattr(importlib.import_module(model.__module__), "eager_attention_forward")
    fused = (getattr(model, f"_supports_{x}", False) for x in ("sdpa", "flash_attn", "flex_attn"))
    return attends and not any(fused)


def _refusal(model_type: str) -> UnsupportedError:
    return UnsupportedError(
        f'{model_type} has attention of its own, so it cannot take attn_implementation="{NAME}"; '
        "load it with transformers as usual, and call cutegen.nn.replace_layers"
    )


def _is_band(
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    allow_is_causal_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> bool:
    """Whether `causal`, `window` and the padding say all. A static cache has unused keys last."""
    if not allow_is_causal_skip or isinstance(q_offset, Tensor) or torch.compiler.is_compiling():
        return False
    chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    return q_offset + q_length == kv_offset + kv_length and not chunked


def _padding(
    batch_size: int,
    kv_length: int,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """[batch, keys]. It carries the window, which not every model tells its attention of."""
    window = local_size if local_size and local_size < kv_length else None
    padded = attention_mask is not None and not bool(attention_mask.all())
    if not padded and not window:
        return None
    seen = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    if attention_mask is not None:
        given = attention_mask[:, kv_offset : kv_offset + kv_length]
        seen = torch.nn.functional.pad(given, (0, kv_length - given.shape[1]))
    setattr(seen, _BAND, (window, padded))
    return seen


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The inputs are [batch, heads, seq, dim]."""
    if dropout:
        raise ArgumentError(f"dropout is {dropout}; cutegen has none, so call model.eval()")
    if others.get("position_bias") is not None:
        raise ArgumentError("position_bias is given; cutegen's attention takes none")
    mask, keys = attention_mask, key.shape[2]
    band: dict[str, Any] = {}
    if mask is not None and mask.dim() == 4:
        mask = mask[..., :keys]
    else:
        window, padded = getattr(mask, _BAND, (sliding_window, mask is not None))
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        band["causal"] = bool(causal)
        if causal and window and window < keys:
            band["window"] = window - 1, 0
        mask = mask[:, None, None].bool() if padded and mask is not None else None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = attention(q, k, v, mask=mask, scale=scaling, softcap=softcap or None, sinks=s_aux, **band)
    return out, None
