"""16-bit and W8A8 experts, as the MoE GEMM reads them and as users store them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from cutegen import _tensor_checks as check
from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import round_up
from cutegen.quant.staging import release
from cutegen.quant.weight import QuantizedWeight

VERSION = 1
PADDING = 16  # both sizes of an expert are padded to a multiple of this where they are K
FORMATS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
_STORED_DTYPES = (torch.bfloat16, torch.float16, torch.uint8, torch.int8)  # by their header number
_NAMES = ("values", "scales", "input_scale")


@dataclass(frozen=True, eq=False, repr=False)
class RowMajorWeight:
    values: Tensor  # [experts, N, K]: bf16, fp16, int8, or e4m3 as uint8
    scales: Tensor | None = None  # fp32 [experts, N], for 8-bit values
    input_scale: Tensor | None = None  # fp32 [1]: the static scale of 8-bit activations

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the GEMM's operands."""
        return torch.float8_e4m3fn if self.values.dtype == torch.uint8 else self.values.dtype

    def __repr__(self) -> str:
        shape, static = list(self.values.shape), "" if self.input_scale is None else ", static"
        return f"RowMajorWeight({self.dtype}{static}, shape={shape}, device='{self.device}')"

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name in _NAMES if (x := getattr(self, name)) is not None}

    def state_dict(self) -> dict[str, Tensor]:
        header = torch.tensor([VERSION, _STORED_DTYPES.index(self.values.dtype)], device="cpu")
        return {"header": header, **self._tensors()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "RowMajorWeight":
        if missing := [name for name in ("header", "values") if name not in state]:
            raise ArgumentError(f"state has no {missing[0]!r}; it must come from state_dict()")
        if (header := state["header"].flatten().tolist())[:1] != [VERSION]:
            raise ArgumentError(
                f"header is {header}; this release reads row-major format {VERSION}, its first "
                "number"
            )
        weight = cls(state["values"], state.get("scales"), state.get("input_scale")).checked()
        if header != weight.state_dict()["header"].tolist():
            raise ArgumentError(f"header is {header}, which is not that of {weight.dtype} values")
        return weight

    def checked(self) -> "RowMajorWeight":
        """Check the dtypes and shapes, which the kernel trusts, and return the weight."""
        values = self.values
        if values.dim() != 3 or values.dtype not in _STORED_DTYPES or values.shape[2] % PADDING:
            raise ArgumentError(
                f"values is {values.dtype} {list(values.shape)}; it must be [E, N, K] in bfloat16, "
                f"float16, int8 or uint8, with K a multiple of {PADDING}"
            )
        is_8_bit = self.dtype in FORMATS
        if is_8_bit and self.scales is None:
            raise ArgumentError(f"scales is missing; {self.dtype} values need one for each row")
        shapes = {"scales": (values.shape[:2], "[E, N]"), "input_scale": ((1,), "[1]")}
        for name, (shape, meaning) in shapes.items():
            if (scale := getattr(self, name)) is None:
                continue
            if not is_8_bit or scale.dtype != torch.float32:
                raise ArgumentError(
                    f"{name} is {scale.dtype} and values is {values.dtype}; only 8-bit values have "
                    "scales, which must be float32"
                )
            check.shape(name, scale, shape, meaning)
        return self


def pack_floats(gate_up: Sequence[Tensor], down: Tensor) -> tuple[RowMajorWeight, RowMajorWeight]:
    """Pack 16-bit weights. An expert's up rows follow its gate rows."""
    return RowMajorWeight(stacked_rows(gate_up)), RowMajorWeight(_padded([down], down.shape[1]))


def pack_codes(
    gate_up: Sequence[QuantizedWeight], down: QuantizedWeight, input_scales: Sequence[Tensor | None]
) -> tuple[RowMajorWeight, RowMajorWeight]:
    """Pack FP8 or symmetric int8 weights with one scale per channel."""

    def signed(codes: Tensor) -> Tensor:
        return codes.bitwise_xor_(128).view(torch.int8) if down.format == "int8" else codes

    zero = 128 if down.format == "int8" else 0
    scales = stacked_rows([weight.scales[..., 0].float() for weight in gate_up])
    codes = signed(stacked_rows([weight.codes for weight in gate_up], zero))
    release(gate_up)
    down_codes = signed(_padded([down.codes], down.shape[1], zero))
    down_scales = _padded([down.scales[..., 0].float()], down.shape[1])
    return (
        RowMajorWeight(codes, scales, input_scales[0]),
        RowMajorWeight(down_codes, down_scales, input_scales[1]),
    )


def stacked_rows(gate_up: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Join [E, I] or [E, I, H] tensors along I, with each one's I and H padded."""
    return _padded(gate_up, round_up(gate_up[0].shape[1], PADDING), fill)


def _padded(parts: Sequence[Tensor], rows: int, fill: int = 0) -> Tensor:
    experts, used_rows, *columns = parts[0].shape
    padded = parts[0].new_full(
        (experts, len(parts), rows, *(round_up(size, PADDING) for size in columns)), fill
    )
    for index, part in enumerate(parts):
        corner = [slice(size) for size in (used_rows, *columns)]
        padded.select(1, index)[(slice(None), *corner)] = part.detach()
    return padded.flatten(1, 2)


def has_row_scales(weight: QuantizedWeight) -> bool:
    return weight.format in FORMATS.values() and weight.scales.shape[-1] == 1


def is_w8a8(weight: QuantizedWeight) -> bool:
    """Whether a weight is FP8 or symmetric int8, with one scale per channel."""
    return has_row_scales(weight) and (weight.zeros is None or bool((weight.zeros == 128).all()))


def check_codes(name: str, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    if weight.format != FORMATS[dtype] or not is_w8a8(weight):
        kind = "FP8" if dtype == torch.float8_e4m3fn else "symmetric int8"
        raise ArgumentError(
            f"activation_dtype is {dtype} and {name} is {weight}; one scale for each token or "
            f"tensor needs {kind} weights with one scale per channel or matrix. 4-bit weights are "
            "packed as usual, and fused_moe takes their activation_dtype"
        )


def static_scales(given: object, device: torch.device) -> list[Tensor]:
    """Return `activation_scales` as two fp32 tensors of shape [1]."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ArgumentTypeError(
            f'activation_scales is {given!r}; it must be None, "token" or a pair of scales'
        )
    scales = []
    for scale in given:
        is_tensor = isinstance(scale, Tensor) and scale.numel() == 1 and scale.is_floating_point()
        if not is_tensor and (not isinstance(scale, Real) or isinstance(scale, bool)):
            raise ArgumentTypeError(
                f"activation_scales holds {scale!r}; a scale must be a float or a tensor of one"
            )
        scales.append(torch.tensor([float(scale)], dtype=torch.float32, device="cpu"))
        if not torch.finfo(torch.float32).tiny <= scales[-1].item() < math.inf:
            raise ArgumentError(
                f"activation_scales holds {float(scale)}; a scale must be positive and finite in "
                "float32"
            )
    return [scale.to(device) for scale in scales]
