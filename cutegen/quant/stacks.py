"""Rearranging quantised weights into the stacks that `pack_experts` takes."""

from collections.abc import Sequence
from typing import Any

import torch

from cutegen.emitters.marlin.packing import BITS
from cutegen.quant.weight import QuantizedWeight


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """They share shape, format and group size. Some may have lost their zeros or their order to
    the importer, for being the plain ones."""
    parts: dict[str, Any] = dict(vars(weights[0]))
    for name in ("codes", "scales", "zeros", "g_idx", "global_scale"):
        each = [getattr(weight, name) for weight in weights]
        if (like := next((x for x in each if x is not None), None)) is not None:
            for index in (index for index, x in enumerate(each) if x is None):
                plain = (
                    weights[index].groups() if name == "g_idx" else 1 << BITS[parts["format"]] - 1
                )
                each[index] = torch.zeros_like(like).add_(plain)
            parts[name] = torch.stack(each)
    return QuantizedWeight(**parts)


def every_other_row(weight: QuantizedWeight, first: int) -> QuantizedWeight:
    parts: dict[str, Any] = dict(vars(weight))
    for name in ("codes", "scales", "zeros"):
        parts[name] = None if parts[name] is None else parts[name][..., first::2, :]
    return QuantizedWeight(**parts)
