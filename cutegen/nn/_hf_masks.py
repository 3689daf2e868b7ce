"""The masks of transformers: making them, and translating them for `cutegen.attention`.

A causal batch needs no [queries, keys] mask, because the kernel applies `causal`, `window` and the
sequences' lengths itself. The mask function then returns None or a *compact mask*, which has five
dimensions as no other mask in transformers has. Not every model tells its attention function of the
sliding window, so the window travels in that shape, which `.to()` and `.clone()` preserve. A window
of 1 stands for no window.

    [batch, window, 1, 1, 0]           no padding
    [batch, window, 1, 1, keys]        bool padding that has holes
    [batch, window, 2 or 3, 1, keys]   int32 values of _LENGTHS, repeated along the other dimensions

The last form has 1 in place of `keys` if it has a window, since `generate` makes it contiguous.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cutegen._errors import ArgumentError, UnsupportedError

_COMPACT_DIMS = 5
_HIDDEN = torch.finfo(torch.float16).min  # Additive masks hide a key with their dtype's minimum.
_LENGTHS = ("cache_leftpad", "seqused_k", "seqused_q")


class _Keys(NamedTuple):
    """The keys that a mask covers."""

    batch: int
    size: int
    end: int | Tensor  # the keys up to the last query's own; a static cache has more
    window: int | None
    device: torch.device | str

    @property
    def is_full(self) -> bool:
        return not isinstance(self.end, Tensor) and self.end == self.size

    def padding(self, attention_mask: Tensor, first_key: int) -> Tensor:
        """Return [batch, keys], true for the keys that are neither padding nor unused."""
        own = attention_mask[:, first_key : first_key + self.size].bool()
        own = functional.pad(own, (0, self.size - own.shape[1])).expand(self.batch, -1)
        return own & (torch.arange(self.size, device=own.device) < self.end)

    def shaped(self, rows: Tensor, columns: int) -> Tensor:
        """Return [batch, rows, 1 or columns] as a compact mask."""
        return rows[:, None, :, None].expand(-1, self.window or 1, -1, -1, columns)


def make(
    masking: Any,
    reads_masks: bool,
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
    """Return None, a compact mask or a full one.

    `masking` is transformers.masking_utils. `reads_masks` says that the model may ask for a full
    mask in order to work on it.
    """
    if unknown := [name for name, value in others.items() if value is not None]:
        raise UnsupportedError(
            f"cutegen's mask function was given {', '.join(unknown)}, which it cannot apply; "
            "use another attn_implementation"
        )
    if attention_mask is not None and attention_mask.dim() == _COMPACT_DIMS:
        return attention_mask  # For a static cache, generate makes the mask ahead of the model.
    pattern = mask_function or masking.causal_mask_function
    window = local_size if local_size and local_size < kv_length else None
    keys = _Keys(batch_size, kv_length, q_offset + q_length - kv_offset, window, device)
    if reads_masks:  # for a static cache, generate makes the mask without asking the model
        may_skip = allow_is_causal_skip and keys.is_full
    else:  # transformers allows no skip when a static cache decodes, since SDPA could not apply it
        may_skip = allow_is_causal_skip or q_length == 1
    if (
        may_skip
        and _can_inspect(attention_mask, local_size)
        and _is_causal(masking, pattern, local_size)
    ):
        padding = None if attention_mask is None else keys.padding(attention_mask, kv_offset)
        compact = _compact(keys, padding, q_length, is_static=not allow_is_causal_skip)
        if compact is not None:
            # Some layers pass the config's window to attention even where their mask has none.
            claimed = getattr(config, "sliding_window", None)
            is_claimed = isinstance(claimed, int) and claimed < kv_length
            return compact if window or compact.numel() or is_claimed else None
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


def _can_inspect(padding: Tensor | None, window: int | None) -> bool:
    """Return whether the padding may be read on the host, and a window's closure looked into."""
    if torch.compiler.is_compiling():
        return padding is None and window is None
    return padding is None or not (padding.is_cuda and torch.cuda.is_current_stream_capturing())


def _compact(keys: _Keys, padding: Tensor | None, queries: int, is_static: bool) -> Tensor | None:
    """Return a compact mask if one fits. With padding, this takes one host synchronization.

    With `is_static`, a full cache keeps the form that it had while it filled, for a compiled graph.
    """
    has_holes = has_left = has_right = False
    if padding is not None:
        first = padding.byte().argmax(1)
        last = (padding * torch.arange(1, keys.size + 1, device=padding.device)).amax(1)
        found = torch.stack([last - first != padding.sum(1), first > 0, last < keys.end])
        has_holes, has_left, has_right = found.any(1).tolist()
    if padding is not None and has_holes:
        # The kernel aligns masks bottom-right, but a static cache has unused keys last.
        return keys.shaped(padding[:, None], keys.size) if keys.is_full else None
    if keys.is_full and not (has_left or has_right or is_static):
        return keys.shaped(torch.empty(keys.batch, 1, 0, dtype=torch.bool, device=keys.device), 0)
    if padding is None:
        first = torch.zeros(keys.batch, dtype=torch.int32, device=keys.device)
        last = first + keys.end
    lengths = [first, last]
    if has_right:  # dropping as many queries as keys leaves the others' positions as they were
        lengths.append(queries - (keys.end - last))
    return keys.shaped(torch.stack(lengths, 1).int()[..., None], 1 if keys.window else keys.size)


def translate(
    mask: Tensor | None,
    batch: int,
    keys: int,
    causal: bool,
    sliding_window: int | tuple[int, int] | None,
) -> tuple[Tensor | None, dict[str, Any]]:
    """Return the op's boolean `mask`, and its arguments for `causal`, `window` and the lengths.

    A full or compact mask is complete, as in eager attention. Any other leaves the rest to
    `causal` and `sliding_window`, as in FlashAttention.
    """
    if mask is None:
        return None, _bounds(causal, sliding_window, keys)
    if not isinstance(mask, Tensor):
        raise ArgumentError(f"attention_mask is a {type(mask).__name__}; it must be a tensor")
    if mask.dim() == _COMPACT_DIMS:
        window, form = mask.shape[1] if mask.shape[1] > 1 else None, mask.shape[2:]
        if form in ((1, 1, 0), (1, 1, keys)):
            return mask[:, 0].bool() if mask.shape[-1] else None, _bounds(True, window, keys)
        columns = 1 if window else keys
        if form in ((2, 1, columns), (3, 1, columns)) and mask.dtype == torch.int32:
            lengths = dict(zip(_LENGTHS, mask[:, 0, :, 0, 0].unbind(1), strict=False))
            return None, _bounds(True, window, keys) | lengths
    if mask.dim() == 4 and (mask.shape[-1] == 1 or mask.shape[-1] >= keys):
        return _boolean(mask[..., :keys]), {}
    if mask.shape in ((1, keys), (batch, keys)) and not mask.is_floating_point():
        return mask[:, None, None].bool(), _bounds(causal, sliding_window, keys)
    raise ArgumentError(
        f"attention_mask has shape {list(mask.shape)} and dtype {mask.dtype}; expected "
        f"[batch, heads, queries, {keys}], or padding as [{batch}, {keys}] of bools or integers"
    )


def without_lengths(
    mask: Tensor | None, bounds: dict[str, Any], queries: int, keys: int
) -> tuple[Tensor | None, dict[str, Any]]:
    """Return `translate`'s result with any lengths written out as a full boolean mask."""
    if "seqused_k" not in bounds:
        return mask, bounds
    first, last = (bounds[name][:, None, None, None] for name in _LENGTHS[:2])
    used = bounds["seqused_q"][:, None, None, None] if "seqused_q" in bounds else queries
    key = torch.arange(keys, device=last.device)
    position = torch.arange(queries, device=last.device)[:, None] + last - used
    visible = (key >= first) & (key < last) & (key <= position)
    return visible & (key >= position - bounds["window"][0]) if "window" in bounds else visible, {}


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
