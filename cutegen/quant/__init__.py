"""Quantized weights: their formats, importing them from checkpoints, and packing them."""

from cutegen.quant.experts import pack_experts
from cutegen.quant.pack import pack_weight
from cutegen.quant.packed import PackedExperts, PackedWeight
from cutegen.quant.quantize import quantize_weight
from cutegen.quant.weight import QuantizedWeight

__all__ = [
    "PackedExperts",
    "PackedWeight",
    "QuantizedWeight",
    "pack_experts",
    "pack_weight",
    "quantize_weight",
]
