"""attn_implementation="cutegen", for transformers."""

import importlib
import inspect
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.nn import _hf_blocks as blocks
from cutegen.nn import _hf_masks as masks
from cutegen.nn._hf_arguments import refuse_unknown
from cutegen.ops import attention

NAME = "cutegen"
# A decoding step with so few rows and so many keys is worth making a tensor of lengths for, since
# that selects the split-KV kernel.
_DECODE_ROWS, _SPLIT_KEYS = 64, 1024


def transformers(module: str = "") -> Any:
    try:
        package = importlib.import_module("transformers")
    except ImportError as error:
        raise UnsupportedError(f"{error}; run: pip install 'transformers>=5.17'") from error
    return importlib.import_module(f"transformers.{module}") if module else package


def register_attention() -> None:
    """Register cutegen's attention with transformers, as `attn_implementation="cutegen"`.

    `from_pretrained` does this itself. Calling it again changes nothing.

    Raises:
        UnsupportedError: transformers is not installed.

    Examples:
        >>> from transformers import AutoModelForCausalLM
        >>> cutegen.nn.register_attention()
        >>> model = AutoModelForCausalLM.from_pretrained(
        ...     "my-bf16-model", attn_implementation="cutegen"
        ... )
    """
    masking = transformers("masking_utils")
    is_foreign = torch.compiler.assume_constant_result(_has_own_attention)
    reads_masks = torch.compiler.assume_constant_result(lambda kind: _reads_masks(kind))

    def mask(**arguments: Any) -> Tensor | None:
        if is_foreign(kind := getattr(arguments.get("config"), "model_type", "")):
            raise _refusal(kind)
        return masks.make(masking, reads_masks(kind), **arguments)

    transformers().AttentionInterface.register(NAME, _attend)
    transformers().AttentionMaskInterface.register(NAME, mask)


def check_attention(model_type: str) -> None:
    if _has_own_attention(model_type):
        raise _refusal(model_type)


def _model_class(model_type: str) -> type | None:
    library = transformers()
    if model_type not in library.CONFIG_MAPPING:
        return None
    config = library.CONFIG_MAPPING[model_type]
    for models in (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_MAPPING):
        if isinstance(model := models.get(config, None), type):
            return model
    return None


def _has_own_attention(model_type: str) -> bool:
    """Return whether a model bypasses the attention interface, and would misread our masks."""
    if (model := _model_class(model_type)) is None:
        return False
    is_open = getattr(model, "_can_set_attn_implementation", lambda: True)()
    return not is_open or _is_eager_only(model)


@cache
def _reads_masks(model_type: str) -> bool:
    """Return whether a model may demand a full mask, to work on it outside of attention.

    The mask function cannot tell that demand from a static cache's, so only the source shows it.
    """
    if (model := _model_class(model_type)) is None:
        return True
    try:
        source = inspect.getsource(importlib.import_module(model.__module__))
    except OSError:
        return True
    return "allow_is_causal_skip" in source


def _is_eager_only(model: type) -> bool:
    """Return whether a model supports no fused attention.

    Such a model may add to the mask as if it held floats, or not say whether it is causal.
    """
    attends = hasattr(importlib.import_module(model.__module__), "eager_attention_forward")
    fused = (getattr(model, f"_supports_{x}", False) for x in ("sdpa", "flash_attn", "flex_attn"))
    return attends and not any(fused)


def _refusal(model_type: str) -> UnsupportedError:
    return UnsupportedError(
        f'{model_type} has attention of its own, so it cannot take attn_implementation="{NAME}"; '
        "load it with transformers as usual, and call cutegen.nn.replace_layers"
    )


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [batch, heads, queries, dim]
    key: Tensor,  # [batch, kv_heads, keys, dim]
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks
    indices: Tensor | None = None,  # the top-k keys of DeepSeek's sparse attention
    block_indices: Tensor | None = None,  # the top-k blocks of MiniMax's
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Run `cutegen.attention` for transformers' attention interface."""
    if dropout:
        raise ArgumentError(f"dropout is {dropout}; cutegen has none, so call model.eval()")
    refuse_unknown(others)
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    mask, bounds = masks.translate(attention_mask, batch, keys, causal, sliding_window)
    overlays = []
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        overlays.append(masks.same_sequence(cu_seq_lens_q, cu_seq_lens_k, batch, queries, keys))
    if indices is not None:
        overlays.append(masks.chosen_keys("indices", indices, heads, keys))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    attend = partial(attention, q, scale=scaling, softcap=softcap or None, sinks=s_aux)
    if block_indices is not None:
        size = blocks.block_size(module)
        mask, bounds = masks.without_lengths(mask, bounds, queries, keys)
        slots = others.get("cache_position") if attention_mask is None else None
        blocks.refuse_padding(block_indices, mask, slots, others.get("position_ids"))
        is_plain = mask is None and not overlays and bounds == {"causal": True}
        if is_plain and blocks.fit_the_op(block_indices, query, key):
            used = keys if slots is None else blocks.keys_in_use(slots, queries, keys)
            if used is not None:
                k, v, lists = k[:, :used], v[:, :used], block_indices.transpose(1, 2)
                return attend(k, v, causal=True, block_indices=lists, block_size=size), None
        overlays.append(masks.chosen_keys("block_indices", block_indices, heads, keys, size))
        if slots is not None:
            # A static cache has unused keys last, so the queries' slots decide what is past.
            overlays.append(torch.arange(keys, device=slots.device) <= slots[:, None])
    for overlay in overlays:
        mask = overlay.to(query.device) if mask is None else mask & overlay.to(mask.device)
    is_decoding = queries * heads <= _DECODE_ROWS * key.shape[1] and keys >= _SPLIT_KEYS
    is_shared = mask is None or mask.shape[1:3] == (1, 1)
    if is_decoding and is_shared and "seqused_k" not in bounds:
        bounds["seqused_k"] = torch.full((batch,), keys, dtype=torch.int32, device=key.device)
    return attend(k, v, mask=mask, **bounds), None
