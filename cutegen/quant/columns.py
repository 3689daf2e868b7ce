"""Where a weight's columns go when it is packed: every run of a group's size must share a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import BITS, BLOCK, FIXED_GROUPS, GROUPS
from cutegen.quant.weight import QuantizedWeight

_CHUNK = 8  # the kernel reads x in pieces of this many columns


@dataclass(frozen=True)
class Columns:
    group: int | None  # as the kernel sees it
    source: Tensor  # [experts, packed columns]: the weight's column, or -1 for padding
    source_group: Tensor  # [experts, packed groups]: the weight's group
    used: int  # packed columns up to the last real one, rounded up to whole pieces
    lead: int | None  # if x can be read as it is, the padding ahead of it

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Columns":
        """`weight` has an expert dimension."""
        return _in_order(weight) if weight.g_idx is None else _by_group(weight, weight.g_idx.long())


def _in_order(weight: QuantizedWeight) -> Columns:
    """A shard that starts inside a group is padded back to the group's start."""
    (experts, _, k), size = weight.shape, weight.group_size
    group = size and min(size, BLOCK)
    lead = weight.group_offset % group if group else 0
    source = torch.arange(round_up(lead + k, BLOCK), device=weight.device) - lead
    starts = source[:: group or BLOCK] + weight.group_offset
    source_group = (starts // (size or BLOCK)).clamp_(max=weight.scales.shape[-1] - 1)
    source = source.where((source >= 0) & (source < k), -1)
    direct = lead % _CHUNK == k % _CHUNK == 0
    spread = source.expand(experts, -1), source_group.expand(experts, -1)
    return Columns(group, *spread, round_up(lead + k, _CHUNK), lead if direct else None)


def _by_group(weight: QuantizedWeight, groups: Tensor) -> Columns:
    """Sort the columns by group. On a shard of K, groups have uneven sizes and each is padded."""
    experts, _, count = weight.scales.shape
    sizes = groups.new_zeros(experts, count).scatter_add_(1, groups, torch.ones_like(groups))

    def padded(group: int) -> Tensor:
        return (sizes + group - 1) // group * group

    def bits(group: int) -> float:
        return int(padded(group).sum(1).max()) * (BITS[weight.format] + 16 / group)

    group = FIXED_GROUPS.get(weight.format) or min(filter(None, GROUPS), key=bits)
    ends = padded(group).cumsum(1)
    used = int(ends.max())
    sorted_groups, columns = groups.sort(stable=True)
    gaps = (ends - padded(group)) - (sizes.cumsum(1) - sizes)  # padding ahead of each group
    places = torch.arange(groups.shape[1], device=groups.device) + gaps.gather(1, sorted_groups)
    source = groups.new_full((experts, round_up(used, BLOCK)), -1).scatter_(1, places, columns)
    source_group = groups.new_zeros(experts, ceil_div(used, BLOCK) * BLOCK // group)
    source_group.scatter_(1, places // group, sorted_groups)
    return Columns(group, source, source_group, used, None)
