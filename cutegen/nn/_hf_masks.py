"""The masks of transformers: making them, and translating them for `cutegen.attention`.

A plain causal batch needs no [queries, keys] mask, because the kernel applies `causal` and `window`
itself. The mask function then returns None or a *compact mask*: the padding, as a boolean tensor of
[batch, window, 1, 1, keys]. Not every model tells its attention function of the sliding window, so
the window travels in that shape, which `.to()` and `.clone()` preserve. A window of 1 stands for no
window, and 0 keys for no padding. No other mask in transformers has five dimensions.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cutegen._errors import ArgumentError, UnsupportedError

_COMPACT_DIMS = 5
_HIDDEN = torch.finfo(torch.float16).min  # Additive masks hide a key with their dtype's minimum.


def make(
    masking: Any,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] | None = None,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    dtype: torch.dtype | None = None,  # Only additive masks have a use for it.
    **others: Any,
) -> Tensor | None:
    """Return None, a compact mask or a full one. `masking` is transformers.masking_utils."""
    if unknown := [name for name, value in others.items() if value is not None]:
        raise UnsupportedError(
            f"cutegen's mask function was given {', '.join(unknown)}, which it cannot apply; "
            "use another attn_implementation"
        )
    if attention_mask is not None and attention_mask.dim() == _COMPACT_DIMS:
        return attention_mask  # For a static cache, generate makes the mask ahead of the model.
    pattern = mask_function or masking.causal_mask_function
    if (
        allow_is_causal_skip
        and not torch.compiler.is_compiling()
        # The kernel aligns masks bottom-right, but a static cache has unused keys last.
        and not isinstance(q_offset, Tensor)
        and q_offset + q_length == kv_offset + kv_length
        and _is_causal(masking, pattern, local_size)
    ):
        window = local_size if local_size and local_size < kv_length else None
        compact = _compact(attention_mask, window, batch_size, kv_length, kv_offset, device)
        # Some layers pass the config's window to attention even where their mask has none.
        claimed = getattr(config, "sliding_window", None)
        is_needed = window or compact.numel() or (isinstance(claimed, int) and claimed < kv_length)
        return compact if is_needed else None
    full: Tensor | None = masking.sdpa_mask(
        batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset,
        kv_offset=kv_offset, mask_function=pattern, attention_mask=attention_mask,
        local_size=local_size, allow_is_causal_skip=False,
        allow_is_bidirectional_skip=allow_is_bidirectional_skip, use_vmap=use_vmap, device=device,
    )  # fmt: skip
    return full


def _is_causal(masking: Any, pattern: Callable[..., Any], window: int | None) -> bool:
    """Return whether a mask pattern is causal attention in this window, with no overlay."""
    if window is None:
        return pattern is masking.causal_mask_function
    return window > 1 and _same(pattern, masking.sliding_window_causal_mask_function(window))


def _same(first: Any, second: Any) -> bool:
    """Compare closures by their code and by the values that they have captured."""
    if type(first) is not type(second):
        return False
    if isinstance(first, FunctionType):
        cells = [tuple(x.cell_contents for x in f.__closure__ or ()) for f in (first, second)]
        return first.__code__ is second.__code__ and _same(*cells)
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return isinstance(first, int) and first == second


def _compact(
    padding: Tensor | None,
    window: int | None,
    batch: int,
    keys: int,
    first_key: int,
    device: torch.device | str,
) -> Tensor:
    if padding is not None:
        padding = padding[:, first_key : first_key + keys].bool()
        padding = functional.pad(padding, (0, keys - padding.shape[1]))
    if padding is None or padding.all():
        padding = torch.empty(batch, 0, dtype=torch.bool, device=device)
    return padding[:, None, None, None].expand(-1, window or 1, -1, -1, -1)


def translate(
    mask: Tensor | None,
    batch: int,
    keys: int,
    causal: bool,
    sliding_window: int | tuple[int, int] | None,
) -> tuple[Tensor | None, dict[str, Any]]:
    """Return the op's boolean `mask`, and its `causal` and `window` arguments.

    A full or compact mask is complete, as in eager attention. Any other leaves the rest to
    `causal` and `sliding_window`, as in FlashAttention.
    """
    if mask is None:
        return None, _bounds(causal, sliding_window, keys)
    if not isinstance(mask, Tensor):
        raise ArgumentError(f"attention_mask is a {type(mask).__name__}; it must be a tensor")
    if mask.dim() == _COMPACT_DIMS and mask.shape[2:] in ((1, 1, 0), (1, 1, keys)):
        window = mask.shape[1] if mask.shape[1] > 1 else None
        return mask[:, 0].bool() if mask.shape[-1] else None, _bounds(True, window, keys)
    if mask.dim() == 4 and (mask.shape[-1] == 1 or mask.shape[-1] >= keys):
        return _boolean(mask[..., :keys]), {}
    if mask.shape in ((1, keys), (batch, keys)) and not mask.is_floating_point():
        return mask[:, None, None].bool(), _bounds(causal, sliding_window, keys)
    raise ArgumentError(
        f"attention_mask has shape {list(mask.shape)} and dtype {mask.dtype}; expected "
        f"[batch, heads, queries, {keys}], or padding as [{batch}, {keys}] of bools or integers"
    )


def _bounds(causal: bool, window: int | tuple[int, int] | None, keys: int) -> dict[str, Any]:
    if isinstance(window, tuple):
        return {"causal": causal, "window": window}
    if window and window < keys:  # transformers counts the query's own key as part of the window.
        return {"causal": causal, "window": (window - 1, 0 if causal else window - 1)}
    return {"causal": causal}


def _boolean(mask: Tensor) -> Tensor:
    if not mask.is_floating_point():
        return mask
    visible = mask == 0
    if not (visible | (mask <= _HIDDEN)).all():
        raise UnsupportedError(
            "attention_mask adds a bias to the scores; cutegen's attention can only hide keys, "
            "so each entry must be 0, -inf or the dtype's minimum"
        )
    return visible


def chosen_keys(name: str, indices: Tensor, heads: int, keys: int, block_size: int = 1) -> Tensor:
    """Return the mask of a sparse attention indexer's top-k keys, or blocks of keys.

    `indices` is [batch, queries, top_k] or [batch, head groups, queries, top_k]. An entry that is
    out of range, such as -1, chooses nothing.
    """
    grouped = indices[:, None] if indices.dim() == 3 else indices
    if grouped.dim() != 4 or heads % grouped.shape[1] or grouped.is_floating_point():
        raise ArgumentError(
            f"{name} has shape {list(indices.shape)} and dtype {indices.dtype}; expected integers "
            f"of [batch, queries, top_k], or [batch, a divisor of {heads} heads, queries, top_k]"
        )
    blocks = (keys + block_size - 1) // block_size
    columns = grouped.long().masked_fill((grouped < 0) | (grouped >= blocks), blocks)
    chosen = columns.new_zeros(*columns.shape[:-1], blocks + 1, dtype=torch.bool)
    chosen = chosen.scatter_(-1, columns, True).repeat_interleave(block_size, -1)[..., :keys]
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(heads // groups, 1)


def same_sequence(starts_q: Any, starts_k: Any, batch: int, queries: int, keys: int) -> Tensor:
    """Return the block-diagonal mask of packed sequences, from their cumulative lengths."""
    if not (
        isinstance(starts_q, Tensor)
        and isinstance(starts_k, Tensor)
        and queries == keys
        and torch.equal(starts_q, starts_k)
        and starts_q[-1] == batch * queries
    ):
        raise UnsupportedError(
            "cu_seq_lens_q and cu_seq_lens_k must be equal tensors that end at the batch's "
            f"{batch * queries} tokens; cutegen's attention takes packed sequences only without "
            "cached keys"
        )
    tokens = torch.arange(batch * queries, device=starts_q.device).view(batch, 1, queries)
    sequence = torch.searchsorted(starts_q.long(), tokens, right=True)
    return sequence[..., None] == sequence[..., None, :]
