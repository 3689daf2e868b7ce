"""Layers, loading them from checkpoints, and transformers. The names in `__all__` are public."""

from cutegen.nn._checkpoint import Checkpoint
from cutegen.nn._hf_attention import register_attention
from cutegen.nn._hf_layers import replace_layers
from cutegen.nn._hf_loading import from_pretrained
from cutegen.nn._layers import BlockwiseLinear, Experts, MarlinLinear
from cutegen.nn._scaled_linear import ScaledLinear
from cutegen.nn._transformed import TransformedLinear

__all__ = [
    "BlockwiseLinear",
    "Checkpoint",
    "Experts",
    "MarlinLinear",
    "ScaledLinear",
    "TransformedLinear",
    "from_pretrained",
    "register_attention",
    "replace_layers",
]
