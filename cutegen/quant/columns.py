"""Where a weight's columns go when it is packed, and which quantization group each belongs to."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen._numbers import round_up
from cutegen.emitters.marlin.packing import BLOCK, LOOKUP
from cutegen.quant.weight import QuantizedWeight

_CHUNK = 8  # The kernel reads x in 16-byte vectors of this many columns.


@dataclass(frozen=True)
class Columns:
    group: int | None  # the group size that the kernel sees
    source: Tensor  # [experts, packed columns]: the weight's column, or -1 for padding
    source_group: Tensor  # [experts, packed groups]: the weight's group
    used: int  # packed columns up to the last real one, rounded up to whole vectors
    k_offset: int | None  # padding ahead of the first column; None if x must be reordered

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Columns":
        """Return the packed columns of a weight of shape [E, N, K]."""
        return _in_order(weight) if weight.g_idx is None else _by_group(weight, weight.g_idx.long())


def _in_order(weight: QuantizedWeight) -> Columns:
    """Keep the columns' order. A shard that starts inside a group is padded back to its start."""
    (experts, _, k), size = weight.shape, weight.group_size
    group = size and min(size, BLOCK)
    k_offset = weight.group_offset % group if group else 0
    source = torch.arange(round_up(k_offset + k, BLOCK), device=weight.device) - k_offset
    starts = source[:: group or BLOCK] + weight.group_offset
    source_group = (starts // (size or BLOCK)).clamp_(max=weight.scales.shape[-1] - 1)
    source = source.where((source >= 0) & (source < k), -1)
    direct = k_offset % _CHUNK == k % _CHUNK == 0
    per_expert = source.expand(experts, -1), source_group.expand(experts, -1)
    return Columns(group, *per_expert, round_up(k_offset + k, _CHUNK), k_offset if direct else None)


def _by_group(weight: QuantizedWeight, groups: Tensor) -> Columns:
    """Sort act-order columns by group. A shard of K has uneven groups, which are looked up."""
    k, group = weight.shape[-1], min(weight.group_size or BLOCK, BLOCK)
    sorted_groups, columns = groups.sort(stable=True)
    source = torch.nn.functional.pad(columns, (0, -k % BLOCK), value=-1)
    sorted_groups = torch.cat([sorted_groups, sorted_groups[:, -1:].expand(-1, -k % BLOCK)], 1)
    runs, used = sorted_groups.unflatten(1, (-1, group)), round_up(k, _CHUNK)
    if torch.equal(runs[..., 0], runs[..., -1]):
        return Columns(group, source, runs[..., 0], used, None)
    return Columns(LOOKUP, source, sorted_groups, used, None)


class ActOrderSteps(NamedTuple):
    order: Tensor  # int32 [experts, columns of all steps]: the weight's column, or -1
    words: Tensor  # int32 [experts, steps, VISIT_WORDS]: the `visits` tensor


def plan_act_order_steps(columns: Columns, window_rows: int) -> ActOrderSteps:
    """List the K steps of a weight whose groups are looked up in a table of scales.

    A step reads one weight block and at most `window_rows` rows of the table, so a block with more
    groups takes several steps. Experts with fewer steps end with empty ones.
    """
    groups = columns.source_group
    indices = torch.arange(groups.shape[1], device=groups.device).expand_as(groups)
    windows = (groups - groups[:, ::BLOCK].repeat_interleave(BLOCK, 1)) // window_rows
    step = ((windows != windows.roll(1, 1)) | (indices % BLOCK == 0)).cumsum(1) - 1
    experts, count = len(groups), int(step.max()) + 1

    def per_step(values: Tensor, reduction: str) -> Tensor:
        empty = groups.new_zeros(experts, count)
        return empty.scatter_reduce_(1, step, values, reduction, include_self=False)

    def per_column(values: Tensor, absent: int) -> Tensor:
        empty = groups.new_full((experts, count * BLOCK), absent)
        return empty.scatter_(1, step * BLOCK + indices % BLOCK, values)

    first, last = per_step(groups, "amin"), per_step(groups, "amax")
    rows = per_column(groups - first.gather(1, step), 0).to(torch.uint8)
    by_lane = rows.view(experts, count, BLOCK // 16, 2, 4, 2).permute(0, 1, 4, 2, 3, 5).flatten(2)
    descriptor = (
        per_step(indices // BLOCK, "amin"),
        first,
        last - first + 1,
        torch.zeros_like(first),
    )
    words = torch.cat([by_lane.view(torch.int32), torch.stack(descriptor, 2).int()], 2)
    used = columns.used if count * BLOCK == groups.shape[1] else count * BLOCK
    return ActOrderSteps(per_column(columns.source, -1)[:, :used].int().contiguous(), words)
