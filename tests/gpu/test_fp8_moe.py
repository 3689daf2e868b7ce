"""fused_moe with FP8 experts and activations."""

import operands
import pytest
import torch
import weights
from groups import fp8_experts
from late_writer import write_late
from operands import E4M3, same_bits
from promises import assert_overlapping_runs_agree, assert_traceable, reset_peak_memory
from weights import moe_inputs, poison_free_memory

import cutegen

pytestmark = pytest.mark.gpu


def pack(layer, **biases):
    return cutegen.pack_experts(*layer, **biases, activation_dtype=E4M3)


def rounded(rows):
    return operands.dequantize(*operands.quantized(rows, 1), 1)


def check(result, x, layer, gates, ids, **options):
    """Against fp64 on the quantized tokens, as good as fp64 that quantizes the activations too."""
    exact, quantized = (
        weights.layer(rounded(x), layer, gates, ids, torch.float64, between=step, **options)
        for step in (None, rounded)
    )
    assert (result - exact).norm() <= 1.1 * (quantized - exact).norm()
    assert ((result - quantized).norm(dim=1) <= 0.03 * quantized.norm(dim=1)).all()


@pytest.mark.parametrize("tokens", [1, 3, 40, 150, 1500])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.native(when=lambda x: x.tokens < 1000 and x.dtype == torch.bfloat16)
def test_the_layer_matches_fp64(tokens, dtype):
    layer, (x, gates, ids) = fp8_experts(), moe_inputs(tokens, dtype=dtype)
    poison_free_memory()
    check(cutegen.fused_moe(x, pack(layer), gates, ids), x, layer, gates, ids)


@pytest.mark.usefixtures("each_grouped_kernel")
@pytest.mark.parametrize("gated", [False, True])
def test_exact_sums_are_quantized_as_the_quantizer_does(gated):
    """With `down` the identity, the result shows the first GEMM's codes and scales."""
    gate, up, _ = fp8_experts(12, 384, 384, make=operands.exact, factor=2**-4)
    identity = torch.eye(384, device="cuda").expand(12, -1, -1).to(E4M3)
    layer = gate if gated else None, up, cutegen.QuantizedWeight.from_fp8(identity, 1.0)
    counts = torch.tensor([1, 17, 40, 64, 65, 90, 100, 127, 128, 200, 330, 700], device="cuda")
    ids = torch.repeat_interleave(counts)[:, None]
    x, gates = (
        torch.randint(-2, 3, (len(ids), 384), device="cuda") / 2,
        torch.ones_like(ids).float(),
    )
    x[:, ::128] = 1.75  # makes each scale a power of two
    result = cutegen.fused_moe(x.bfloat16(), pack(layer), gates, ids, activation="relu2")
    expected = weights.layer(x, layer, gates, ids, torch.float64, "relu2", between=rounded)
    assert ((result - expected).abs() > 2**-8 * expected.abs()).float().mean() < 1e-5


@pytest.mark.parametrize("tokens", [2, 900])
@pytest.mark.parametrize(
    ("activation", "gated", "on_input"),
    [("swigluoai", True, False), ("gelu", True, True), ("relu2", False, False),
     ("swiglu2.5", True, False), ("situ", True, False), ("gelu_tanh", True, False)],
)  # fmt: skip
def test_activations_biases_and_odd_widths(tokens, activation, gated, on_input):
    gate, up, down = fp8_experts(hidden=400, inner=328)
    layer, (x, gates, ids) = (gate if gated else None, up, down), moe_inputs(tokens, hidden=400)
    biases = [None if w is None else torch.randn(w.shape[:2], device="cuda") for w in layer]
    packed = pack(layer, **dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True)))
    result = cutegen.fused_moe(
        x, packed, gates, ids, activation=activation, router_weight_on_input=on_input
    )
    check(result, x, layer, gates, ids, activation=activation, biases=biases, on_input=on_input)


@pytest.mark.parametrize("gated", [False, True])
def test_few_and_many_tokens_give_the_same_bits_at_odd_widths(gated):
    """On sm90, the small batches run on the MoE GEMM and the whole one on the grouped GEMM."""
    gate, up, down = fp8_experts(hidden=400, inner=328)
    packed, (x, gates, ids) = pack((gate if gated else None, up, down)), moe_inputs(900, hidden=400)
    whole = cutegen.fused_moe(x, packed, gates, ids)
    for count in (2, 90, 310):
        some = cutegen.fused_moe(x[:count], packed, gates[:count], ids[:count])
        assert same_bits(some, whole[:count])


def test_shards_that_cut_scale_blocks_sum_to_the_whole():
    (gate, up, down), (x, gates, ids) = fp8_experts(inner=512), moe_inputs(70)
    cuts = [(0, 80), (80, 272), (272, 512)]
    shards = [[gate.shard(1, *cut), up.shard(1, *cut), down.shard(2, *cut)] for cut in cuts]
    total = sum(cutegen.fused_moe(x, pack(shard), gates, ids).float() for shard in shards)
    expected = weights.layer(rounded(x), (gate, up, down), gates, ids, torch.float64)
    assert (total - expected).norm() <= 0.03 * expected.norm()


@pytest.mark.native
def test_routes_to_nowhere_repeats_and_remote_experts():
    layer, (x, gates, _) = fp8_experts(), moe_inputs(4)
    ids = torch.tensor([[-1, -1], [5, -1], [5, 5], [9, 8]], device="cuda")
    poison_free_memory()
    result = cutegen.fused_moe(x, pack(layer), gates, ids)
    assert not result[[0, 3]].any()
    check(result, x, layer, gates, ids)
    local = torch.tensor([-1, -1, *range(8), -1, -1], device="cuda")
    mapped = cutegen.fused_moe(x, pack(layer), gates, ids.where(ids < 0, ids + 2), expert_map=local)
    assert same_bits(mapped, result)


def test_a_thousand_experts_and_many_routes():
    layer, (x, gates, ids) = fp8_experts(1024, 128, 128), moe_inputs(60, 1024, 128, top_k=19)
    check(cutegen.fused_moe(x, pack(layer), gates, ids), x, layer, gates, ids)


def test_a_tokens_bits_do_not_depend_on_its_batch():
    packed, (x, gates, ids) = pack(fp8_experts()), moe_inputs(1200)
    whole = cutegen.fused_moe(x, packed, gates, ids)
    for count in (1200, 300, 100, 1):
        some = torch.randperm(1200, device="cuda")[:count]
        assert same_bits(cutegen.fused_moe(x[some], packed, gates[some], ids[some]), whole[some])
    assert cutegen.fused_moe(x[:0], packed, gates[:0], ids[:0]).shape == (0, 512)
    assert same_bits(cutegen.fused_moe(x.T.contiguous().T, packed, gates, ids, out=x), whole)


def test_a_graph_follows_new_routes_and_reloaded_weights():
    packed, (x, gates, ids), graph = pack(fp8_experts()), moe_inputs(300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cutegen.fused_moe(x, packed, gates, ids)
    packed.copy_(pack(layer := fp8_experts(seed=1)))
    ids[:, 0] = 3
    graph.replay()
    check(out, x, layer, gates, ids)


@pytest.mark.parametrize("graphs", [False, True], ids=["streams", "graphs"])
def test_layers_that_overlap_share_no_counter(graphs):
    packed, (x, gates, ids) = pack(fp8_experts()), moe_inputs(2000)
    with cutegen.configure(sm_count=20):
        assert_overlapping_runs_agree(lambda: cutegen.fused_moe(x, packed, gates, ids), graphs)


def test_waits_for_a_predecessor_that_signals_early():
    packed, (x, gates, ids) = pack(fp8_experts()), moe_inputs(50)
    expected = cutegen.fused_moe(x, packed, gates, ids)
    for tensor in (x, gates, ids, *(t for t in packed.state_dict().values() if t.is_cuda)):
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.fused_moe(x, packed, gates, ids), expected)


@pytest.mark.parametrize("experts", [8, 256])
def test_temporary_memory_follows_the_routes(experts):
    packed, (x, gates, ids) = pack(fp8_experts(experts)), moe_inputs(200, experts)
    reset_peak_memory()
    cutegen.fused_moe(x, packed, gates, ids, out=x)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 1.05 * ids.numel() * (3 * 512 + 256)


def test_opcheck_and_torch_compile():
    packed, (x, gates, ids) = pack(fp8_experts()), moe_inputs(40)

    def model(x):
        y = cutegen.fused_moe(x, packed, gates, ids)
        return cutegen.fused_moe(y, packed, gates, ids, out=torch.empty_like(x))

    assert_traceable(model, x, ops=2)


@pytest.mark.parametrize("tokens", [3, 700])
def test_power_of_two_rounds_the_scales_of_both_gemms_inputs(tokens):
    layer, (x, gates, ids) = fp8_experts(), moe_inputs(tokens)

    def rounded_up(rows):
        return operands.dequantize(*operands.quantized(rows, 1, power_of_two=True), 1)

    expected = weights.layer(rounded_up(x), layer, gates, ids, torch.float64, between=rounded_up)
    result, plain = (
        cutegen.fused_moe(x, pack(layer), gates, ids, power_of_two=on) for on in (True, False)
    )
    assert (result - expected).norm() < 0.012 * expected.norm() < (plain - expected).norm() / 2
