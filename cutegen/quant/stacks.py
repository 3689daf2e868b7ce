"""Rearranging quantized weights into the stacks that `pack_experts` takes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from cutegen.emitters.marlin.packing import BITS
from cutegen.quant.weight import QuantizedWeight


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stack weights of one shape, format and group size along a new expert dimension.

    An importer drops symmetric zero points and a plain `g_idx`. If only some experts lack those,
    they are filled in again.
    """
    parts: dict[str, Any] = dict(vars(weights[0]))
    for name in ("codes", "scales", "zeros", "g_idx", "global_scale"):
        each = [getattr(weight, name) for weight in weights]
        if (like := next((x for x in each if x is not None), None)) is not None:
            for index in (index for index, x in enumerate(each) if x is None):
                center = 2 ** (BITS[parts["format"]] - 1)
                plain = weights[index].groups() if name == "g_idx" else center
                each[index] = torch.zeros_like(like).add_(plain)
            parts[name] = torch.stack(each)
    return QuantizedWeight(**parts)


def every_other_row(weight: QuantizedWeight, first: int) -> QuantizedWeight:
    rows = copy.copy(weight)
    for name in ("codes", "_stored", "scales", "zeros"):
        if (values := vars(weight).get(name)) is not None:
            vars(rows)[name] = values[..., first::2, :]
    return rows
