"""Round-to-nearest quantization of a weight, with no calibration."""

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import round_up
from cutegen.emitters.marlin.packing import BITS, BLOCK, MX_CODES
from cutegen.model.schemes import BLOCKWISE, FORMATS
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant import minifloats
from cutegen.quant.weight import QuantizedWeight
from cutegen.quant.weight_checks import DEFAULT_GROUP_SIZE, INTEGER_FORMATS, checked_group_size

Parts = dict[str, Tensor]  # QuantizedWeight's arguments, for one matrix


def quantize_weight(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = DEFAULT_GROUP_SIZE,
    zero_point: bool = False,
) -> QuantizedWeight:
    """Quantize a floating-point weight by rounding to nearest, with no calibration.

    Args:
        weight: [N, K], or [E, N, K] for experts, in fp16, bf16 or fp32 on the CPU or a GPU.
        format: "int4", "int8", "fp8", "fp8-block" (128 x 128 scales), "mxfp8", "mxfp4" or
            "nvfp4".
        group_size: Columns that share a scale: 16, 32, 64, a multiple of 128, or None for one scale
            per output channel. MXFP8 and MXFP4 always have 32, NVFP4 16 and "fp8-block" 128.
        zero_point: Quantize asymmetrically. For int4 and int8 only.

    Returns:
        A weight on the same device. Pass it to `pack_weight` or `pack_experts` before use.

    Raises:
        ArgumentError: The weight is empty or not finite, the format is unknown, or the format
            does not allow this `group_size` or `zero_point`.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "int4", zero_point=True)
        >>> weight.scales.shape, weight.zeros.dtype
        (torch.Size([64, 2]), torch.uint8)
    """
    return quantize_part(weight, format, group_size, zero_point, amax=None)


def quantize_part(
    weight: Tensor, format: str, group_size: int | None, zero_point: bool, amax: float | None
) -> QuantizedWeight:
    """Quantize whole groups that may be only a part of a matrix.

    `amax` is that matrix's largest magnitude, which sets NVFP4's global scale. None finds it here.
    """
    blocks = format == BLOCKWISE
    if blocks and group_size != BLOCK:
        raise ArgumentError(f"group_size is {group_size}; for {format} it must be {BLOCK}")
    if not isinstance(format, str) or format not in FORMATS:
        raise ArgumentError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    format = "fp8" if blocks else format
    weight = check.matrix("weight", weight, check.FLOATS, "N, K")
    check.finite("weight", weight)
    if not isinstance(zero_point, bool):
        raise ArgumentTypeError(f"zero_point is {zero_point!r}; it must be True or False")
    if zero_point and format not in INTEGER_FORMATS:
        raise ArgumentError(f"zero_point is True; for {format} it must be False")
    size = checked_group_size(format, group_size, weight.shape[-1])
    if weight.ndim == 2:
        parts = _quantize_matrix(weight, format, size, zero_point, blocks, amax)
    else:  # One expert at a time keeps the fp32 intermediates small.
        experts = [_quantize_matrix(x, format, size, zero_point, blocks, amax) for x in weight]
        parts = {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}
    return QuantizedWeight(
        format,
        parts["codes"],
        parts["scales"],
        parts.get("zeros"),
        size,
        global_scale=parts.get("global_scale"),
    )


def _quantize_matrix(
    matrix: Tensor,
    format: str,
    size: int | None,
    zero_point: bool,
    blocks: bool,
    amax: float | None,
) -> Parts:
    rows, columns = matrix.shape
    size = min(size or columns, columns)
    # Every group's range includes 0, so padding with zeros changes no scale.
    padded = matrix.new_empty(rows, round_up(columns, size), dtype=torch.float32)
    padded[:, :columns], padded[:, columns:] = matrix, 0
    groups = padded.view(rows, -1, size)  # Each format divides this one fp32 copy in place.
    if format in INTEGER_FORMATS:
        parts = _integers(groups, BITS[format], zero_point, matrix.dtype)
    elif format == "fp8":
        parts = _fp8(groups, torch.float32, BLOCK) if blocks else _fp8(groups, matrix.dtype)
    else:
        parts = _microscaled(groups, BITS[format]) if format in MX_CODES else _nvfp4(groups, amax)
    parts["codes"] = parts["codes"].flatten(1)[:, :columns].contiguous()
    return parts


def _stored_scales(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales up, so that no weight is clipped and no scale is 0. A group of zeros gets 1."""
    scales = exact.to(dtype)
    above = scales.nextafter(torch.full_like(scales, torch.inf))
    return torch.where(scales.double() < exact, above, scales).masked_fill(exact == 0, 1)


def _integers(groups: Tensor, bits: int, zero_point: bool, dtype: torch.dtype) -> Parts:
    largest, center = 2**bits - 1, 2 ** (bits - 1)
    below = -groups.amin(-1).clamp(max=0).double()
    above = groups.amax(-1).clamp(min=0).double()
    if zero_point:
        scales = _stored_scales((below + above) / largest, dtype)
        zeros = (below / scales).round().float()
    else:
        scales = _stored_scales(torch.maximum(below / center, above / (largest - center)), dtype)
        zeros = torch.full_like(scales, center, dtype=torch.float32)
    codes = groups.div_(scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, largest)
    parts = {"codes": codes.to(torch.uint8), "scales": scales}
    return parts | {"zeros": zeros.to(torch.uint8)} if zero_point else parts


def _fp8(groups: Tensor, dtype: torch.dtype, block_rows: int = 1) -> Parts:
    largest = torch.nn.functional.pad(groups.abs().amax(-1), (0, 0, 0, -len(groups) % block_rows))
    largest = largest.unflatten(0, (-1, block_rows)).amax(1).repeat_interleave(block_rows, 0)
    scales = _stored_scales(largest[: len(groups)].double() / minifloats.E4M3_MAX, dtype)
    codes = minifloats.encode_e4m3(groups.div_(scales[..., None]))
    return {"codes": codes.view(torch.uint8), "scales": scales}


def _microscaled(groups: Tensor, bits: int) -> Parts:
    """Quantize to MXFP4 or MXFP8. Each scale is the smallest power of two that clips nothing."""
    largest = minifloats.E2M1_MAX if bits == 4 else minifloats.E4M3_MAX
    encode = minifloats.encode_e2m1 if bits == 4 else minifloats.encode_e4m3
    fraction, exponent = torch.frexp(groups.abs().amax(-1).double() / largest)
    exponent -= (fraction == 0.5).int()
    scales = (exponent + minifloats.E8M0_BIAS).clamp(min=0).to(torch.uint8)
    codes = encode(groups.div_(minifloats.decode_e8m0(scales)[..., None])).view(torch.uint8)
    return {"codes": codes, "scales": scales}


def _nvfp4(groups: Tensor, amax: float | None) -> Parts:
    """Quantize to NVFP4. The global scale maps the largest block scale to e4m3's maximum."""
    exact = groups.abs().amax(-1).double() / minifloats.E2M1_MAX
    largest = exact.max() if amax is None else exact.new_full((), amax) / minifloats.E2M1_MAX
    global_scale = _stored_scales(largest / minifloats.E4M3_MAX, torch.float32)
    scales = minifloats.encode_e4m3((exact / global_scale).float())
    steps = (scales.float() * global_scale)[..., None]
    codes = minifloats.encode_e2m1(groups.div_(steps.masked_fill(steps == 0, torch.inf)))
    return {"codes": codes, "scales": scales.view(torch.uint8), "global_scale": global_scale}
