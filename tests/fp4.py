"""What FP4 and FP8 activations should be after quantization, in plain PyTorch."""

import torch
from operands import E4M3

FP4 = torch.float4_e2m1fn_x2
GROUPS = {"mxfp4": 32, "nvfp4": 16}
_EVEN_FIRST = (0.0, 1.0, 2.0, 4.0, 0.5, 1.5, 3.0, 6.0)  # argmin takes the first of two that tie


def _power_of_two_above(x):
    fraction, exponent = torch.frexp(x)
    return torch.exp2(exponent.double() - (fraction == 0.5).double())


def as_fp4(x, format, k_offset=0):
    """Return the float64 values that 16-bit tokens have in MXFP4 or NVFP4."""
    size, columns, is_half = GROUPS[format], x.shape[1], x.dtype == torch.float16
    padded = torch.nn.functional.pad(x.double(), (k_offset, -(k_offset + columns) % size))
    groups = padded.unflatten(1, (-1, size))
    limit = (1.5 if format == "mxfp4" else 1.875) * 2.0 ** (15 if is_half else 127)
    exact = groups.abs().amax(2, keepdim=True).clamp(max=limit) / 6
    least = 2.0 ** (-23 if is_half else -120)
    if format == "mxfp4":
        steps = _power_of_two_above(exact.clamp(min=least))
    else:
        token = _power_of_two_above((exact.amax(1, keepdim=True) / 448).clamp(min=least * 512))
        steps = (exact / token).float().to(E4M3).double() * token
    magnitudes = padded.new_tensor(_EVEN_FIRST)
    scaled = (groups.abs() / steps).nan_to_num(0).clamp(max=6)
    nearest = magnitudes[(scaled[..., None] - magnitudes).abs().argmin(-1)]
    return (nearest * steps).copysign(groups).flatten(1)[:, k_offset : k_offset + columns]


def as_fp8(x):
    """Return the float64 values that tokens have in FP8, with one scale for each."""
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-4) / x.new_tensor([448.0]).float()
    return (x.float() / scale).clamp(-448, 448).to(E4M3).double() * scale


def rounded(x, format, kind, k_offset=0):
    return as_fp4(x, format, k_offset) if kind == FP4 else as_fp8(x)
