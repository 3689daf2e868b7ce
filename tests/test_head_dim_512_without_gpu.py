"""The launches of attention at head dim 512."""

import pytest
import torch
from heads import BF16
from operands import E4M3

import cutegen
from cutegen.archs import ARCHS
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import choose_decode
from cutegen.emitters.attention.problem import AttentionProblem

each_target = pytest.mark.parametrize("arch", ARCHS)


def operands(dim=512, dim_v=512, dtype=BF16):
    shapes = (32, dim), (4, dim), (4, dim_v)
    return [torch.empty(1, 100, *shape, dtype=dtype) for shape in shapes]


@each_target
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("dims", [(512, 512), (336, 400), (64, 512), (512, 64)], ids=str)
def test_the_launches_write_each_column_once(dry, arch, dims, dtype, masked):
    q, k, v = operands(*dims, dtype)
    with cutegen.configure(arch=arch):
        out = cutegen.attention(q, k, v, mask=torch.ones(100, dtype=torch.bool) if masked else None)
    column = 0
    for spec, launch in zip(dry, dry.launches, strict=True):
        assert (launch["v"], launch["out"]) == (
            v[..., column:].data_ptr(),
            out[..., column:].data_ptr(),
        )
        assert spec.dim >= dims[0]
        assert spec.dim_v >= launch["value_dim"]
        assert spec.masked == masked
        column += launch["value_dim"]
    assert column == dims[1]


@each_target
@pytest.mark.parametrize("cache", [DataType.bf16, DataType.e4m3, DataType.s8], ids=str)
def test_two_drafts_read_their_keys_once_in_a_bounded_workspace(arch, cache):
    sizes = 16, 4096, 32, 4, 512, 512, DataType.bf16, DataType.bf16
    problem = AttentionProblem(*sizes, cache=cache, page_size=16)
    choice = choose_decode.choose(problem, Machine(ARCHS[arch], 132))
    assert choice.spec.item_rows >= 2 * 8
    assert 4 * choice.workspace_floats <= 64e6
    for keys in (1, 4096, 2**24):
        row_blocks = choose_decode.countable_tokens(problem, keys)  # a token has 8 rows
        assert 0 < 16 * 4 * row_blocks * (-(-keys // choice.spec.step_keys) + 2) <= 2**30
