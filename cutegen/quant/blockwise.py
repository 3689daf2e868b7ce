"""FP8 experts with 128 x 128 scales, as the grouped GEMM reads them and as users store them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cutegen import _tensor_checks as check
from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.quant.staging import own_codes, release
from cutegen.quant.weight import QuantizedWeight, check_type, stacked

VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class BlockwiseWeight:
    codes: Tensor  # uint8 [experts, N, K]: e4m3
    scales: Tensor  # fp32 [experts, ceil(N / 128), ceil(K / 128)]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __repr__(self) -> str:
        return f"BlockwiseWeight(shape={list(self.codes.shape)}, device='{self.device}')"

    def state_dict(self) -> dict[str, Tensor]:
        header = torch.tensor([VERSION], device="cpu")
        return {"header": header, "codes": self.codes, "scales": self.scales}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "BlockwiseWeight":
        if missing := [name for name in ("header", "codes", "scales") if name not in state]:
            raise ArgumentError(f"state has no {missing[0]!r}; it must come from state_dict()")
        if (header := state["header"].flatten().tolist()) != [VERSION]:
            raise ArgumentError(
                f"header is {header}; this release reads blockwise format {VERSION}"
            )
        return cls(state["codes"], state["scales"]).checked()

    def checked(self) -> "BlockwiseWeight":
        """Check the shapes, which the kernel trusts, and return the weight."""
        codes, scales = self.codes, self.scales
        if (codes.dim(), codes.dtype, scales.dtype) != (3, torch.uint8, torch.float32):
            raise ArgumentError(
                f"codes is {codes.dtype} {list(codes.shape)} and scales is {scales.dtype}; they "
                "must be uint8 [E, N, K] and float32"
            )
        experts, n, k = codes.shape
        blocks = experts, (n + BLOCK - 1) // BLOCK, (k + BLOCK - 1) // BLOCK
        check.shape("scales", scales, blocks, "[E, ceil(N / 128), ceil(K / 128)]")
        return self


def pack_matrix(weight: QuantizedWeight) -> BlockwiseWeight:
    check_type("weight", weight)
    stack = stacked(weight)
    if weight.group_offset:
        raise ArgumentError(f"weight is {weight}; its columns must start where a block does")
    if (scales := _scales_by_block(stack, 0)) is None:
        raise ArgumentError(
            f"weight is {weight}; it must be FP8 with one scale for each block of 128 x 128, or "
            "one for the matrix. MarlinLinear takes any format"
        )
    return BlockwiseWeight(own_codes(stack), scales)


def pack_layer(
    gate_up: Mapping[str, QuantizedWeight], down: QuantizedWeight
) -> tuple[BlockwiseWeight, BlockwiseWeight]:
    """Pack the gate/up and down weights of an FP8 layer.

    Gate and up rows alternate in blocks of 128. The intermediate size is padded to whole blocks,
    at the front too where a shard starts inside one.
    """
    k_offset, hidden = down.group_offset, down.shape[1]
    if hidden % 16 or gate_up["up"].group_offset:
        raise ArgumentError(
            f"up is {gate_up['up']}; with FP8 activations its K must be a multiple of 16, and "
            "start where a block does"
        )
    scales = [_block_scales(name, weight, k_offset) for name, weight in gate_up.items()]
    codes = in_blocks([weight.codes for weight in gate_up.values()], k_offset)
    release(list(gate_up.values()))
    return (
        BlockwiseWeight(codes, torch.stack(scales, 2).flatten(1, 2)),
        BlockwiseWeight(_padded(down.codes, 2, k_offset), _block_scales("down", down, 0)),
    )


def in_blocks(gate_up: Sequence[Tensor], k_offset: int) -> Tensor:
    """Interleave [E, I, ...] tensors in blocks of 128 rows, as the gate/up GEMM reads them."""
    experts, rows, *rest = gate_up[0].shape
    blocks = gate_up[0].new_zeros(
        experts, ceil_div(k_offset + rows, BLOCK), len(gate_up), BLOCK, *rest
    )
    padded = torch.arange(rows, device=blocks.device) + k_offset
    for index, projection in enumerate(gate_up):  # in place, since a padded copy would be as large
        places = (padded // BLOCK * len(gate_up) + index) * BLOCK + padded % BLOCK
        blocks.flatten(1, 3).index_copy_(1, places, projection)
    return blocks.flatten(1, 3)


def _padded(values: Tensor, dim: int, k_offset: int) -> Tensor:
    shape = list(values.shape)
    shape[dim] = round_up(k_offset + shape[dim], BLOCK)
    padded = values.new_zeros(shape)
    padded.narrow(dim, k_offset, values.shape[dim]).copy_(values)
    return padded


def suits(gate_up: Sequence[QuantizedWeight], down: QuantizedWeight) -> bool:
    """Whether `pack_layer` takes these weights."""
    offsets = [*((weight, down.group_offset) for weight in gate_up), (down, 0)]
    is_aligned = down.shape[1] % 16 == 0 and not gate_up[-1].group_offset
    return is_aligned and all(_scales_by_block(*each) is not None for each in offsets)


def _scales_by_block(weight: QuantizedWeight, k_offset: int) -> Tensor | None:
    """Return one scale per 128 x 128 block. A shard has cut `k_offset` rows off the first block."""
    if weight.format == "fp8" and weight.g_idx is None and weight.group_size in (BLOCK, None):
        scales = weight.scales.detach().float()
        block = (torch.arange(weight.shape[1], device=weight.device) + k_offset) // BLOCK
        firsts = (block.unique() * BLOCK - k_offset).clamp_(min=0)
        if torch.equal(scales[:, firsts[block]], scales):
            columns = ceil_div(weight.group_offset + weight.shape[2], BLOCK)
            return scales[:, firsts].expand(-1, -1, columns).contiguous()
    return None


def _block_scales(name: str, weight: QuantizedWeight, k_offset: int) -> Tensor:
    if (scales := _scales_by_block(weight, k_offset)) is None:
        raise ArgumentError(
            f"{name} is {weight}; FP8 activations need FP8 weights with one scale for each block "
            "of 128 x 128, or for each channel. 4-bit weights are packed as usual, and fused_moe "
            "takes their activation_dtype"
        )
    return scales
