"""The small floating-point types that weights and their scales come in."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
E4M3_MAX = 448.0
E4M3_NAN = 0x7F  # with either sign
E8M0_BIAS = 127
E8M0_NAN = 0xFF
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = E2M1_MAGNITUDES[-1]
E2M1_SIGN = 0b1000


def decode_e2m1(codes: Tensor) -> Tensor:
    # Moved into e4m3's fields, the bits mean the same but for the exponent's bias: 7, not 1.
    as_e4m3 = ((codes & E2M1_SIGN) << 4) | ((codes & (E2M1_SIGN - 1)) << 2)
    return as_e4m3.view(E4M3).float() * 2.0 ** (7 - 1)


def encode_e2m1(values: Tensor) -> Tensor:
    """Round to the nearest e2m1 code. Ties go to the even one, and large values saturate."""
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) * E2M1_SIGN
    for code in range(1, len(E2M1_MAGNITUDES)):
        midpoint = (E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def encode_e4m3(values: Tensor) -> Tensor:
    """Round to the nearest e4m3 value. Large ones saturate, where a plain cast may give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def decode_e8m0(codes: Tensor) -> Tensor:
    return codes.view(E8M0).float()
