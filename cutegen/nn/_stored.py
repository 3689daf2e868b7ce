"""The names under which each tool stores a quantised layer's tensors."""

from collections.abc import Callable

from torch import Tensor

from cutegen.emitters.marlin.packing import BITS
from cutegen.model.schemes import Scheme
from cutegen.nn._tensors import Tensors
from cutegen.quant import QuantizedWeight

_SIGNS = ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_blocks"


def is_quantized(tensors: Tensors, name: str) -> bool:
    return any(name + sign in tensors for sign in _SIGNS)


def weight(tensors: Tensors, name: str, scheme: Scheme) -> QuantizedWeight:
    def need(*parts: str) -> Tensor:
        return tensors[next((x for p in parts if (x := name + p) in tensors), name + parts[0])]

    def get(part: str) -> Tensor | None:
        return tensors.get(name + part)

    bits, size = BITS[scheme.code], scheme.group or -1
    if scheme.storage.startswith("gptq"):
        g_idx = need(".g_idx") if scheme.ordered else get(".g_idx")
        zeros = need(".qzeros") if scheme.zero_point else None
        options = bits, size, not scheme.zero_point, scheme.storage
        return QuantizedWeight.from_gptq(need(".qweight"), need(".scales"), zeros, g_idx, *options)
    if scheme.storage == "awq":
        parts = need(".qweight"), need(".scales"), need(".qzeros")
        return QuantizedWeight.from_awq(*parts, group_size=size)
    if scheme.storage == "gpt-oss":
        return QuantizedWeight.from_mxfp4(need("_blocks"), need("_scales"))
    stored = need(".weight_packed", ".weight"), need(".weight_scale", ".weight_scale_inv")
    if scheme.code == "fp8":
        return QuantizedWeight.from_fp8(*stored, group_size=scheme.group)
    if scheme.code == "mxfp4":
        return QuantizedWeight.from_mxfp4(*stored)
    if scheme.code == "nvfp4":
        return QuantizedWeight.from_nvfp4(*stored, _global_scale(need, scheme))
    zeros = need(".weight_zero_point") if scheme.zero_point else None
    others = zeros, get(".weight_g_idx"), get(".weight_shape")
    return QuantizedWeight.from_compressed_tensors(
        stored[0], stored[1], *others, bits, group_size=size
    )


def _global_scale(need: Callable[[str], Tensor], scheme: Scheme) -> Tensor:
    if scheme.storage == "modelopt":
        return need(".weight_scale_2")
    return need(".weight_global_scale").float().reciprocal()
