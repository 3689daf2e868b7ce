"""Inputs for the grouped GEMM in each layout, with NaN in all padding."""

import itertools
from typing import NamedTuple

import operands
import torch

import cutegen

LAYOUTS = ["offsets", "m_indices", "masked_m", "psum_m"]


class Groups(NamedTuple):
    a: torch.Tensor  # the groups' rows, one after the other
    a_scale: torch.Tensor
    b: torch.Tensor
    b_scale: torch.Tensor
    counts: list

    @classmethod
    def of(cls, counts, n, k, make=operands.exact):
        weights = [make(0, n, k, seed=group + 1)[2:] for group in range(len(counts))]
        b, b_scale = (torch.stack(each) for each in zip(*weights, strict=True))
        return cls(*make(sum(counts), 0, k)[:2], b, b_scale, counts)

    def each(self):
        """Every group's operands of a dense GEMM."""
        return zip(*(x.split(self.counts) for x in self[:2]), self.b, self.b_scale, strict=True)

    def product(self):
        return torch.cat([operands.product(*each) for each in self.each()])

    def laid_out(self, layout, capacity=None):
        """The op's arguments, and which of its rows are in use."""
        aligned = [count + -count % 128 for count in self.counts]
        room = {
            "offsets": self.counts,
            "m_indices": aligned,
            "psum_m": aligned,
            "masked_m": [capacity or max(self.counts)] * len(self.counts),
        }[layout]
        padded = ([g] * count + [-1] * (room[g] - count) for g, count in enumerate(self.counts))
        indices = torch.tensor([*itertools.chain(*padded)], dtype=torch.int32, device="cuda")
        shape = (len(room), room[0]) if layout == "masked_m" else (sum(room),)
        arguments = {"b": self.b, "b_scale": self.b_scale}
        for name, rows in (("a", self.a), ("a_scale", self.a_scale)):
            raw = rows.view(torch.uint8)
            spread = raw.new_full((len(indices), raw.shape[1]), 0xFF)
            spread[indices >= 0] = raw
            arguments[name] = spread.view(rows.dtype).unflatten(0, shape)
        starts = indices.new_tensor([0, *itertools.accumulate(room)])
        arguments[layout] = {
            "offsets": starts,
            "psum_m": starts[:-1] + indices.new_tensor(self.counts),
            "m_indices": indices,
            "masked_m": indices.new_tensor(self.counts),
        }[layout]
        return arguments, (indices >= 0).view(shape)

    def run(self, layout, dtype=torch.bfloat16, **options):
        """The rows in use, from a result that starts as NaN."""
        arguments, used = self.laid_out(layout)
        out = torch.full((*used.shape, self.b.shape[1]), torch.nan, dtype=dtype, device="cuda")
        return cutegen.grouped_blockwise_gemm(**arguments, out=out, **options)[used]


def fp8_weight(experts, n, k, make=operands.random, factor=None, device="cuda", seed=0):
    matrices = [make(0, n, k, device, seed * experts + i)[2:] for i in range(experts)]
    codes, scales = (torch.stack(each) for each in zip(*matrices, strict=True))
    return cutegen.QuantizedWeight.from_fp8(codes, scales * (factor or k**-0.5), group_size=128)


def fp8_experts(experts=8, hidden=512, inner=256, seed=0, **options):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [fp8_weight(experts, *x, seed=3 * seed + i, **options) for i, x in enumerate(shapes)]
