"""The launches of attention at head dim 512."""

import pytest
import torch
from heads import BF16
from operands import E4M3

import cutegen
from cutegen.archs import ARCHS
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import choose, choose_decode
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


@pytest.mark.parametrize(("sm_count", "ctas"), [(132, [28]), (7, [6]), (2, [2]), (1, [1, 1])])
def test_hopper_takes_whole_clusters_where_it_has_room_for_one(dry, sm_count, ctas):
    q, k, v = operands()
    with cutegen.configure(sm_count=sm_count):
        cutegen.attention(q[:, :, :16], k[:, :, :1], v[:, :, :1])
    assert [launch["ctas"] for launch in dry.launches] == ctas
    assert {launch["cluster_ctas"] for launch in dry.launches} == {min(sm_count, 2)}


@pytest.mark.parametrize("group", [1, 5, 8, 71, 128])
def test_the_two_ctas_boxes_of_q_make_up_a_tile(group):
    problem = AttentionProblem(1, 500, group, 1, 512, 512, DataType.bf16, DataType.bf16)
    choice = choose.choose(problem, Machine(ARCHS["sm90"], 132))
    _, tokens, heads = choice.launch["q_box"]
    assert choice.launch["tile_tokens"] == 2 * tokens
    assert heads * choice.launch["packs_per_kv_head"] == group
    assert 60 <= tokens * heads <= choice.spec.tile_rows == 64
