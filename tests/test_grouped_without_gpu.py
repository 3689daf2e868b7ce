"""The checks, choices and packing of the grouped GEMM, the FP8 layer and 8-bit activations."""

import operands
import pytest
import torch
import weights
from checkout import ROOT
from groups import fp8_experts
from operands import E4M3
from torch._subclasses import FakeTensorMode
from tracing import empty, meta, on_meta, traced

import cutegen
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.emitters.gemm.choose_grouped import choose, ranked
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant

F32, I32 = torch.float32, torch.int32


def arguments(k=256, **options):
    shapes = {"a": (40, k), "a_scale": (40, 2), "b": (3, 136, k), "b_scale": (3, 2, 2)}
    tensors = {x: empty(*s, dtype=F32 if "_" in x else E4M3, **options) for x, s in shapes.items()}
    return tensors | {"offsets": empty(4, dtype=I32, **options)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"offsets": None}, "0 of offsets, m_indices and masked_m"),
        (lambda: {"m_indices": empty(40, dtype=I32)}, "2 of offsets"),
        (lambda: {"offsets": [0, 1, 2, 3]}, "offsets is of type list"),
        (lambda: {"offsets": empty(3, dtype=I32)}, r"offsets has shape \[3\]"),
        (lambda: {"offsets": empty(4)}, "offsets is torch.bfloat16"),
        (lambda: {"offsets": empty(4, dtype=I32, device="cpu")}, "offsets is on cpu"),
        (lambda: {"offsets": None, "m_indices": empty(41, dtype=I32)}, r"m_indices has shape \[41"),
        (lambda: {"offsets": None, "masked_m": empty(3, dtype=I32)}, r"masked_m it must be \[G, M"),
        (lambda: {"a": empty(40, 256)}, "a is torch.bfloat16"),
        (lambda: {"b": empty(136, 256, dtype=E4M3)}, r"b has shape \[136, 256\]"),
        (lambda: {"b": empty(3, 132, 256, dtype=E4M3)}, "N = 132"),
        (lambda: arguments(k=200), "K = 200"),
        (lambda: {"b_scale": empty(2, 2, 2, dtype=F32)}, r"b_scale has shape \[2, 2, 2\]"),
        (lambda: {"a_scale": empty(40, 2, dtype=F32, device="cpu")}, "a_scale is on cpu"),
        (lambda: {"expected_m": 1.5}, "expected_m is 1.5"),
        (lambda: {"out_dtype": F32}, "out_dtype is torch.float32"),
        (lambda: {"out": empty(40, 128)}, r"out has shape \[40, 128\]"),
        (lambda: {"out": empty(40, 136), "out_dtype": torch.half}, "out is torch.bfloat16"),
    ],
)
def test_it_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.grouped_blockwise_gemm(**arguments() | changes())


def test_narrow_tiles_are_for_few_rows():
    def width(groups, rows, n, sm_count=132):
        problem = GroupedProblem(groups, rows, rows, n, 2048, GroupedVariant("offsets"))
        choice = choose(problem, Machine(SM90, sm_count))
        assert 0 < choice.launch["ctas"] <= sm_count
        return choice.spec.tile_n

    assert width(8, 32768, 4096) == width(8, 32768, 4096, sm_count=3) == 256
    assert width(8, 2, 4096) == 128


@pytest.mark.parametrize(
    ("rows", "n", "sm_count", "grid"),
    [(192, 4096, 132, (132, 2)), (192, 4096, 7, (6, 2)), (192, 4096, 1, (1, 1)),
     (192, 4352, 132, (132, 1)), (16, 4096, 132, (132, 1)), (4096, 4096, 132, (132, 1))],
)  # fmt: skip
def test_pairs_are_for_groups_of_a_few_tiles_and_an_even_count_of_columns(rows, n, sm_count, grid):
    problem = GroupedProblem(32, 32 * rows, 32 * rows, n, 2048, GroupedVariant("offsets"))
    choice = next(x for x in ranked(problem, Machine(SM90, sm_count)) if x.spec.tile_n == 256)
    assert (choice.launch["ctas"], choice.launch["cluster_ctas"]) == grid


def pack(layer, **options):
    return cutegen.pack_experts(*layer, **{"activation_dtype": E4M3} | options)


def values_of(packed):
    state = packed.state_dict()
    return [
        operands.dequantize(state[f"{half}.codes"].view(E4M3), state[f"{half}.scales"], 128).float()
        for half in ("up", "down")
    ]


@pytest.mark.parametrize("cut", [(0, 512), (0, 80), (200, 464)])
def test_packing_keeps_every_weight_in_whole_blocks(cut):
    gate, up, down = fp8_experts(2, 144, 512, device="cpu")
    layer = gate.shard(1, *cut), up.shard(1, *cut), down.shard(2, *cut)
    first, second = values_of(pack(layer))
    halves = first.unflatten(1, (-1, 2, 128)).movedim(2, 0).flatten(2, 3)
    k_offset = cut[0] % 128
    for packed, weight, dim in zip((*halves, second), layer, (1, 1, 2), strict=True):
        own = packed.narrow(dim, k_offset, cut[1] - cut[0])
        assert torch.equal(own, weight.dequantize())
        assert packed.count_nonzero() == own.count_nonzero()


def test_packing_costs_no_memory_at_aligned_sizes():
    assert pack(fp8_experts(2, 256, 128, device="cpu")).nbytes == 2 * 3 * (256 * 128 + 2 * 4)


def test_blockwise_format_1_opens():
    stored = torch.load(ROOT / "tests/data/blockwise-format-1.pt")
    opened = cutegen.PackedExperts.from_state_dict(stored["state"])
    layer = [cutegen.QuantizedWeight.from_fp8(*pair, group_size=128) for pair in stored["layer"]]
    fresh = pack(layer, **stored["biases"]).state_dict()
    assert opened.state_dict().keys() == fresh.keys()
    assert all(torch.equal(tensor, fresh[name]) for name, tensor in opened.state_dict().items())
    for changes, message in (
        ({"up.header": torch.tensor([2])}, "reads blockwise format 1"),
        ({"down.scales": torch.ones(2, 3, 1)}, r"scales has shape \[2, 3, 1\]"),
    ):
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.PackedExperts.from_state_dict(stored["state"] | changes)


def test_other_weights_are_refused_fp8_activations_when_packed():
    gate, up, down = fp8_experts(2, 256, 128, device="cpu")
    for name in ("fp8g128", "int4g128"):
        with pytest.raises(cutegen.ArgumentError, match=r"down is .* each block of 128 x 128"):
            pack([gate, up, weights.exact(name, 2, 256, 128, device="cpu")])
    with pytest.raises(cutegen.ArgumentError, match=r"activation_dtype is torch\.int8"):
        pack([gate, up, down], activation_dtype=torch.int8)
    with pytest.raises(cutegen.ArgumentError, match="a multiple of 16"):
        pack(fp8_experts(2, 136, 128, device="cpu"))


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("int4g128", torch.half, "activation_dtype is torch.float16"),
        ("int8g128", torch.int8, "the weight is int8g128"),
        ("int4g128zfloat", E4M3, "the weight is int4g128zfloat"),
        ("mxfp4", torch.int8, "the activations are int8"),
        ("nvfp4", E4M3, "the weight is nvfp4"),
    ],
)
def test_8_bit_activations_name_the_weights_that_they_take(name, kind, message):
    packed = cutegen.pack_weight(weights.exact(name, 64, 256, device="cpu"))
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.marlin_gemm(empty(2, 256, device="cpu"), packed, activation_dtype=kind)


def test_both_ops_trace_as_one_graph_for_any_batch():
    packed = on_meta(pack(fp8_experts(3, 256, 128, device="cpu")))
    fixed = arguments(device="meta")

    def layer(x, gates, ids):
        a, a_scale = cutegen.quantize_fp8(cutegen.fused_moe(x, packed, gates, ids))
        return cutegen.grouped_blockwise_gemm(
            **fixed | {"a": a, "a_scale": a_scale}, expected_m=x.shape[0] // 3
        )

    compiled, graphs = traced(layer)
    for tokens in (100, 301):
        x, gates = meta(tokens, 256), meta(tokens, 2)
        assert compiled(x, gates, gates.int()).shape == (tokens, 136)
    assert len(graphs) == 1
