"""The names under which each tool stores a quantized layer's tensors, and what they mean."""

from dataclasses import replace

import torch
from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen._numbers import ceil_div
from cutegen.emitters.marlin.packing import BITS
from cutegen.model.schemes import Scheme
from cutegen.nn._accounting import LayerTensors
from cutegen.quant import QuantizedWeight
from cutegen.quant.checkpoint_tensors import in_range, unpack
from cutegen.quant.minifloats import E8M0

_MXFP8_GROUP = 32
SCALES = "weight_scale", "weight_scale_inv", "scale", "scale_inv", "qscale_weight"


def weight(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    if scheme.storage.startswith("gptq"):
        return _gptq(layer, scheme)
    if scheme.storage == "awq":
        parts = layer.need("qweight"), layer.need("scales"), layer.need("qzeros")
        return QuantizedWeight.from_awq(*parts, group_size=scheme.group or -1)
    if scheme.storage == "gpt-oss":
        return QuantizedWeight.from_mxfp4(layer.need("blocks"), layer.need("scales"))
    if scheme.code.startswith("int"):
        return _packed_integers(layer, scheme)
    result = _fp8(layer, scheme) if scheme.code == "fp8" else _block_scaled(layer, scheme)
    if scheme.storage == "compressed-tensors":
        _check_placeholders(layer, result)
    return result


def weight_with_zeros(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    """Read part of a layer whose zero points count, even if the part's own look like filler."""
    result = weight(layer, replace(scheme, zero_point=True))
    if result.zeros is None:
        center = 1 << (BITS[scheme.code] - 1)
        result.zeros = torch.full_like(result.scales, center, dtype=torch.uint8)
    return result


def _gptq(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    bits, qweight, scales = BITS[scheme.code], layer.need("qweight"), layer.need("scales")
    g_idx = _g_idx(layer, "g_idx", scheme)
    qzeros = layer.need("qzeros") if scheme.zero_point else layer.get("qzeros")
    symmetric = not scheme.zero_point and (qzeros is None or is_filler(qzeros, bits))
    if symmetric and qzeros is not None and qzeros.ndim == qweight.ndim == 2:
        # Per channel, nothing else shows a wrong number of bits.
        words = ceil_div(qweight.shape[-1] * bits, 32)
        if qzeros.shape[-1] != words:
            raise CheckpointError(
                f"{layer.where}.qzeros has shape {list(qzeros.shape)}; expected [..., {words}] "
                f"for {bits} bits"
            )
    return QuantizedWeight.from_gptq(
        qweight, scales, qzeros, g_idx, bits, scheme.group or -1, symmetric, scheme.storage
    )


def is_filler(qzeros: Tensor, bits: int) -> bool:
    """Whether the zero points of a layer with `sym: true` are only placeholders.

    Writers fill them with one word: the center, the center off by one, or a meaningless value.
    GPTQModel's fallback quantizers store real zero points under `sym: true`, and those count.
    """
    words = qzeros.flatten()
    if not len(words):
        return True
    if qzeros.dtype != torch.int32 or (words != words[0]).any():
        return False
    fields, center = set(unpack(words[:1], bits).tolist()), 1 << (bits - 1)
    return len(fields) > 1 or fields <= {0, center - 1, center, 2 * center - 1}


def _g_idx(layer: LayerTensors, part: str, scheme: Scheme) -> Tensor | None:
    return layer.need(part) if scheme.ordered else layer.get(part)


def _packed_integers(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    codes, shape = layer.need("weight_packed", "weight"), layer.get("weight_shape")
    if codes.dtype == torch.int8 and codes.ndim in (2, 3) and codes.numel():
        shape = torch.tensor(codes.shape) if shape is None else shape
        codes = _words(f"{layer.name}.weight", codes, BITS[scheme.code])
    result = QuantizedWeight.from_compressed_tensors(
        codes,
        layer.need("weight_scale"),
        layer.need("weight_zero_point") if scheme.zero_point else layer.get("weight_zero_point"),
        _g_idx(layer, "weight_g_idx", scheme),
        shape,
        BITS[scheme.code],
        group_size=scheme.group or -1,
    )
    if result.zeros is not None and not scheme.zero_point:
        raise CheckpointError(
            f"{layer.where}.weight_zero_point is off center, but its config group is symmetric"
        )
    return result


def _words(name: str, signed: Tensor, bits: int) -> Tensor:
    """Convert "int-quantized" codes, which take a signed byte each, to "pack-quantized" words."""
    center = 1 << (bits - 1)
    in_range(name, signed, center, start=-center)
    codes = torch.nn.functional.pad(signed, (0, -signed.shape[-1] % (32 // bits)))
    octets = codes.view(torch.uint8) + center  # wraps around for negative codes
    if bits == 4:
        octets = octets[..., 0::2] | octets[..., 1::2] << 4
    return octets.contiguous().view(torch.int32)


def _fp8(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    codes = layer.need("weight", "weight_packed")
    if scheme.storage == "fp8-inverse":
        scale = _reciprocal(layer, "weight_scale_inv")
    else:
        scale = layer.need(*SCALES)
    if scale.dtype == torch.uint8 and (
        scheme.power_of_two or scheme.blocks or scheme.group == _MXFP8_GROUP
    ):
        scale = scale.view(E8M0)
    if scheme.blocks and scale.ndim == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scale = scale[:, 0, :, 0]
    elif scheme.storage == "fbgemm" and scale.ndim == 3:  # one stack's scales are not transposed
        scale = scale.flatten(1).unsqueeze(-1)
    return QuantizedWeight.from_fp8(codes, scale, group_size=scheme.group)


def _block_scaled(layer: LayerTensors, scheme: Scheme) -> QuantizedWeight:
    parts = layer.need("weight_packed", "weight"), layer.need(*SCALES)
    if scheme.code == "mxfp8":
        return QuantizedWeight.from_mxfp8(parts[0], _exponents(layer, parts[1]))
    if scheme.code == "mxfp4":
        return QuantizedWeight.from_mxfp4(parts[0], _exponents(layer, parts[1]))
    if scheme.storage == "modelopt":
        return QuantizedWeight.from_nvfp4(*parts, layer.need("weight_scale_2"))
    return QuantizedWeight.from_nvfp4(*parts, _reciprocal(layer, "weight_global_scale"))


def _exponents(layer: LayerTensors, scales: Tensor) -> Tensor:
    """Return MX scales as exponent bytes. transformers may keep those powers of two in floats."""
    if scales.element_size() == 1 or not scales.is_floating_point():
        return scales
    exponents = scales.float().to(E8M0)
    if not torch.equal(exponents.float(), scales.float()):
        raise CheckpointError(
            f"{layer.where} has scales that are not powers of two, as those of MX formats are"
        )
    return exponents


def _reciprocal(layer: LayerTensors, part: str) -> Tensor:
    return floats(f"{layer.where}.{part}", layer.need(part)).float().reciprocal()


def _check_placeholders(layer: LayerTensors, weight: QuantizedWeight) -> None:
    """Some versions of compressed-tensors store the integer formats' tensors for floats too."""
    for part, unused in (("weight_zero_point", 0), ("weight_g_idx", -1)):
        if (values := layer.get(part)) is not None and (values.float() != unused).any():
            raise CheckpointError(f"{layer.where}.{part} is in use, but {weight.format} has none")
    if (shape := layer.get("weight_shape")) is not None and shape.tolist() != list(weight.shape):
        raise CheckpointError(
            f"{layer.where}.weight_shape is {shape.tolist()}; expected {list(weight.shape)}"
        )


def floats(where: str, values: Tensor) -> Tensor:
    """Return a stored tensor that must hold values and not codes."""
    if not values.is_floating_point() or values.element_size() < 2:
        raise CheckpointError(
            f"{where} has dtype {values.dtype}, which holds codes; expected 16- or 32-bit floats"
        )
    return values
