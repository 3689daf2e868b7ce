"""Where a weight's columns go when it is packed, and which group each run of them has."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen._numbers import round_up
from cutegen.emitters.marlin.packing import BLOCK, LOOKUP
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
    """Sort the columns by group. On a shard of K the groups are uneven, so they are looked up."""
    k, group = weight.shape[-1], min(weight.group_size or BLOCK, BLOCK)
    sorted_groups, columns = groups.sort(stable=True)
    source = torch.nn.functional.pad(columns, (0, -k % BLOCK), value=-1)
    sorted_groups = torch.cat([sorted_groups, sorted_groups[:, -1:].expand(-1, -k % BLOCK)], 1)
    runs, used = sorted_groups.unflatten(1, (-1, group)), round_up(k, _CHUNK)
    if torch.equal(runs[..., 0], runs[..., -1]):
        return Columns(group, source, runs[..., 0], used, None)
    return Columns(LOOKUP, source, sorted_groups, used, None)


class Visits(NamedTuple):
    order: Tensor  # int32 [experts, columns of all visits]: the weight's column, or -1
    words: Tensor  # int32 [experts, visits, VISIT_WORDS]


def plan_visits(columns: Columns, window_rows: int) -> Visits:
    """Cut each block's groups into windows. Experts with fewer visits end with empty ones."""
    groups = columns.source_group
    places = torch.arange(groups.shape[1], device=groups.device).expand_as(groups)
    windows = (groups - groups[:, ::BLOCK].repeat_interleave(BLOCK, 1)) // window_rows
    visit = ((windows != windows.roll(1, 1)) | (places % BLOCK == 0)).cumsum(1) - 1
    experts, count = len(groups), int(visit.max()) + 1

    def per_visit(values: Tensor, reduction: str) -> Tensor:
        empty = groups.new_zeros(experts, count)
        return empty.scatter_reduce_(1, visit, values, reduction, include_self=False)

    def per_column(values: Tensor, absent: int) -> Tensor:
        empty = groups.new_full((experts, count * BLOCK), absent)
        return empty.scatter_(1, visit * BLOCK + places % BLOCK, values)

    first, last = per_visit(groups, "amin"), per_visit(groups, "amax")
    rows = per_column(groups - first.gather(1, visit), 0).to(torch.uint8)
    by_lane = rows.view(experts, count, BLOCK // 16, 2, 4, 2).permute(0, 1, 4, 2, 3, 5).flatten(2)
    place = per_visit(places // BLOCK, "amin"), first, last - first + 1, torch.zeros_like(first)
    words = torch.cat([by_lane.view(torch.int32), torch.stack(place, 2).int()], 2)
    used = columns.used if count * BLOCK == groups.shape[1] else count * BLOCK
    return Visits(per_column(columns.source, -1)[:, :used].int().contiguous(), words)
