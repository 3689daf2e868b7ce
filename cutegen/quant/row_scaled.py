"""A W8A8 matrix with one scale per output channel, as `scaled_gemm` reads it and users store it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cutegen import _tensor_checks as check
from cutegen._errors import ArgumentError
from cutegen.quant.minifloats import E4M3
from cutegen.quant.staging import own_codes
from cutegen.quant.weight import QuantizedWeight, check_type

VERSION = 1
_STORED_DTYPES = (torch.uint8, torch.int8)  # A model's cast would convert an FP8 tensor.
_INT8_CENTER = 128


@dataclass(frozen=True, eq=False, repr=False)
class RowScaledWeight:
    codes: Tensor  # [N, K]: int8, or e4m3 as uint8
    scales: Tensor  # fp32 [N, 1]

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "RowScaledWeight":
        check_type("weight", weight)
        zeros = weight.zeros
        if (
            weight.format not in ("fp8", "int8")
            or len(weight.shape) != 2
            or weight.group_size is not None
            or (zeros is not None and bool((zeros != _INT8_CENTER).any()))
        ):
            raise ArgumentError(
                f"weight is {weight}; it must be one FP8 or symmetric int8 matrix with one scale "
                "per channel. MarlinLinear takes any weight"
            )
        codes = own_codes(weight)
        if weight.format == "int8":
            codes = codes.bitwise_xor_(_INT8_CENTER).view(torch.int8)
        return cls(codes, weight.scales.detach().to(torch.float32, copy=True))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of both of the GEMM's operands."""
        return torch.int8 if self.codes.dtype == torch.int8 else E4M3

    def state_dict(self) -> dict[str, Tensor]:
        header = torch.tensor([VERSION, _STORED_DTYPES.index(self.codes.dtype)], device="cpu")
        return {"header": header, "codes": self.codes, "scales": self.scales}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "RowScaledWeight":
        if missing := [name for name in ("header", "codes", "scales") if name not in state]:
            raise ArgumentError(f"state has no {missing[0]!r}; it must come from state_dict()")
        header, codes, scales = state["header"].flatten().tolist(), state["codes"], state["scales"]
        if header not in ([VERSION, 0], [VERSION, 1]):
            raise ArgumentError(f"header is {header}; this release reads W8A8 format {VERSION}")
        dtype = _STORED_DTYPES[int(header[1])]
        if (codes.dim(), codes.dtype, scales.dtype) != (2, dtype, torch.float32):
            raise ArgumentError(
                f"codes is {codes.dtype} {list(codes.shape)} and scales is {scales.dtype}; they "
                f"must be {dtype} [N, K] and float32"
            )
        check.shape("scales", scales, (len(codes), 1), "[N, 1]")
        return cls(codes, scales)
