"""fused_moe on the MoE GEMM: 16-bit experts, and W8A8 experts with scales for rows."""

from functools import partial

import pytest
import torch
import weights
from late_writer import write_late
from operands import E4M3, same_bits
from promises import assert_overlapping_runs_agree, assert_traceable
from weights import moe_inputs, poison_free_memory

import cutegen
from cutegen.emitters.moe import choose, variants
from cutegen.emitters.moe.problem import ExpertProblem, ExpertVariant

pytestmark = pytest.mark.gpu

BF16, INT8 = torch.bfloat16, torch.int8
each_operand = pytest.mark.parametrize("operand", [BF16, E4M3, INT8], ids=str)
RANGES = {E4M3: 448, INT8: 127}


def layer_of(operand, experts=8, hidden=512, inner=256, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)

    def weight(n, k):
        values = torch.randn(experts, n, k, generator=generator, device="cuda") / k**0.5
        values *= torch.rand(experts, n, 1, generator=generator, device="cuda") + 0.5
        if operand not in RANGES:
            return values.to(operand)
        format = "fp8" if operand == E4M3 else "int8"
        return cutegen.quantize_weight(values, format, group_size=None)

    return [weight(inner, hidden), weight(inner, hidden), weight(hidden, inner)]


def pack(operand, layer, **options):
    dtype = operand if operand in RANGES else None
    return cutegen.pack_experts(*layer, activation_dtype=dtype, **options)


def rounded(operand, scale, rows, amax_limit=None):
    """The rows after quantization under a static scale, or with None under each one's own."""
    limit, rows = RANGES[operand], rows.float()
    # torch divides by a number through its reciprocal, which would break ties differently.
    largest = rows.abs().amax(1, keepdim=True).clamp(1e-4, amax_limit)
    scale = torch.full_like(largest, scale) if scale else largest / torch.full_like(largest, limit)
    codes = (rows / scale).clamp(-limit - (operand == INT8), limit)
    return (codes.round() if operand == INT8 else codes.to(E4M3)).double() * scale


def check(result, operand, x, layer, gates, ids, scales=(None, None), **options):
    run = partial(weights.layer, weights=layer, gates=gates, ids=ids, **options)
    if operand not in RANGES:
        weights.assert_as_good_as_torch(result, run(x, dtype=x.dtype), run(x, dtype=torch.float64))
        return
    exact, quantized = (
        run(rounded(operand, scales[0], x), dtype=torch.float64, between=step)
        for step in (None, lambda rows: rounded(operand, scales[1], rows.to(x.dtype)))
    )
    assert (result - exact).norm() <= 1.15 * (quantized - exact).norm()
    # The tensor cores' error can move a row's largest FP8 input by one code, which is 6% or more.
    bound = 0.07 if operand == E4M3 else 0.02
    assert ((result - quantized).norm(dim=1) <= bound * quantized.norm(dim=1)).all()


@pytest.fixture(params=range(3), ids="config{}".format)
def each_config(request, forced, target, monkeypatch):
    """Make the layer use one of the target's tile configs, or its last."""
    count = len(variants.specs(target, ExpertVariant()))
    if request.param >= count:
        pytest.skip("the target has fewer tile configs")

    def ranked(problem, machine):
        spec = variants.specs(machine.arch, problem.variant, machine.debug)[request.param]
        return [choose.scored(spec, problem, machine)] if spec.tile_m >= problem.block_rows else []

    monkeypatch.setattr(choose, "ranked", ranked)
    forced(ExpertProblem, lambda problem, machine: ranked(problem, machine)[0])


@pytest.mark.parametrize("operand", [BF16, torch.half, E4M3, INT8], ids=str)
def test_the_layer_matches_fp64(operand):
    layer = layer_of(operand)
    packed, dtype = pack(operand, layer), torch.half if operand == torch.half else BF16
    for tokens in (1, 3, 40, 128, 150, 1500):
        x, gates, ids = moe_inputs(tokens, dtype=dtype)
        poison_free_memory()
        check(cutegen.fused_moe(x, packed, gates, ids), operand, x, layer, gates, ids)


@pytest.mark.usefixtures("each_config")
@each_operand
def test_every_tile_height_and_odd_sizes(operand):
    layer = layer_of(operand, 13, hidden=603, inner=297)
    packed = pack(operand, layer)
    many = [1, 16, 17, 40, 0, 64, 65, 90, 100, 127, 128, 200, 700]
    for counts in (many, [0, 33, 1, 150, 0, 0, 17, 2, 0, 0, 5, 0, 48]):
        ids = torch.repeat_interleave(torch.tensor(counts, device="cuda"))
        ids = ids[torch.randperm(len(ids), device="cuda"), None]
        x, gates, _ = moe_inputs(len(ids), hidden=603, top_k=1)
        poison_free_memory()
        with cutegen.override(sm_count=7):
            result = cutegen.fused_moe(x, packed, gates, ids)
        check(result, operand, x, layer, gates, ids)


@pytest.mark.usefixtures("each_config")
def test_small_integers_are_exact_in_fp8():
    """`down` is a scaled identity, so the result shows the first GEMM's sums and their codes."""

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, device="cuda").float()

    matrices = integers(-1, 2, 8, 384, 384), torch.eye(384, device="cuda").expand(8, -1, -1)
    layer = [None] + [
        cutegen.QuantizedWeight("fp8", x.to(E4M3), integers(-3, 0, 8, 384, 1).exp2(), None, None)
        for x in matrices
    ]
    x, ids = integers(-2, 3, 1100, 384), weights.routes(1100, 8, 1)[1]
    packed, gates = pack(E4M3, layer, activation_scales=(0.5, 4)), torch.ones_like(ids).float()
    result = cutegen.fused_moe(x.bfloat16(), packed, gates, ids, activation="relu2")
    expected = weights.layer(
        x, layer, gates, ids, torch.float64, "relu2", between=lambda y: rounded(E4M3, 4, y.to(BF16))
    )
    assert torch.equal(result.double(), expected)


@pytest.mark.parametrize("tokens", [2, 900])
@pytest.mark.parametrize(
    ("operand", "activation", "gated", "on_input"),
    [(BF16, "swigluoai", True, False), (BF16, "gelu", True, True), (BF16, "relu2", False, False),
     (BF16, "swiglustep1.5", True, False), (INT8, "situ", True, True),
     (E4M3, "gelu_tanh", False, True)],
    ids=str,
)  # fmt: skip
def test_activations_and_biases(tokens, operand, activation, gated, on_input):
    gate, up, down = layer_of(operand, hidden=400, inner=328)
    layer, (x, gates, ids) = (gate if gated else None, up, down), moe_inputs(tokens, hidden=400)
    biases = [None if w is None else torch.randn(w.shape[:2], device="cuda") / 4 for w in layer]
    names = "gate_bias", "up_bias", "down_bias"
    packed = pack(operand, layer, **dict(zip(names, biases, strict=True)))
    result = cutegen.fused_moe(
        x, packed, gates, ids, activation=activation, router_weight_on_input=on_input
    )
    options = {"activation": activation, "biases": biases, "on_input": on_input}
    check(result, operand, x, layer, gates, ids, **options)


@pytest.mark.parametrize("operand", [E4M3, INT8], ids=str)
def test_static_scales_saturate_and_follow_the_router_weight_on_the_input(operand):
    layer, scales = layer_of(operand), (2.5 / RANGES[operand], 2 / RANGES[operand])
    packed = pack(operand, layer, activation_scales=scales)
    for tokens in (3, 700):
        x, gates, ids = moe_inputs(tokens)
        check(cutegen.fused_moe(x, packed, gates, ids), operand, x, layer, gates, ids, scales)
        ones, gates = torch.ones_like(gates), torch.full_like(gates, 0.25)
        result = cutegen.fused_moe(4 * x, packed, gates, ids, router_weight_on_input=True)
        assert same_bits(result, cutegen.fused_moe(x, packed, ones, ids))


@pytest.mark.parametrize("operand", [E4M3, INT8], ids=str)
@pytest.mark.parametrize("tokens", [3, 300])
def test_a_bound_saturates_outliers_in_both_gemms(operand, tokens):
    layer, (x, gates, ids) = layer_of(operand), moe_inputs(tokens)
    x[::2, 5::7] *= 40
    run = partial(cutegen.fused_moe, experts=pack(operand, layer), topk_ids=ids)
    result, free = run(x, topk_weights=gates, amax_limit=6), run(x, topk_weights=gates)

    def reference(up_limit, down_limit):
        rows = rounded(operand, None, x, up_limit)
        return weights.layer(
            rows, layer, gates, ids, torch.float64,
            between=lambda rows: rounded(operand, None, rows.to(x.dtype), down_limit),
        )  # fmt: skip

    def error(expected):
        return (result - expected).norm() / expected.norm()

    assert error(reference(6, 6)) < 0.02
    assert min(error(reference(6, None)), error(reference(None, 6))) > 0.06
    assert same_bits(run(x, topk_weights=gates, amax_limit=1e30), free)
    # The bound applies to the weighted input.
    quarters = {"topk_weights": torch.full_like(gates, 0.25), "router_weight_on_input": True}
    unweighted = run(x, topk_weights=torch.ones_like(gates), amax_limit=6)
    assert same_bits(run(4 * x, **quarters, amax_limit=6), unweighted)


@pytest.mark.parametrize("operand", [E4M3, INT8], ids=str)
def test_long_rows_and_a_nan_that_stays_in_its_token(operand):
    layer, (x, gates, ids) = layer_of(operand, 2, 9000, 2100), moe_inputs(5, 2, 9000)
    clean = cutegen.fused_moe(x, packed := pack(operand, layer), gates, ids)
    check(clean, operand, x, layer, gates, ids)
    x[2, 8500] = torch.nan
    result = cutegen.fused_moe(x, packed, gates, ids)
    assert result[2].isnan().all() and same_bits(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("repeats", [1, 50])
@each_operand
def test_routes_to_nowhere_repeats_and_remote_experts(operand, repeats):
    layer, (x, gates, _) = layer_of(operand), moe_inputs(4 * repeats)
    ids = torch.tensor([[-1, -1], [5, -1], [5, 5], [9, 8]] * repeats, device="cuda")
    poison_free_memory()
    result = cutegen.fused_moe(x, packed := pack(operand, layer), gates, ids)
    assert not result[[0, 3]].any()
    check(result, operand, x, layer, gates, ids)
    local = torch.tensor([-1, -1, *range(8), -1, -1], device="cuda")
    mapped = cutegen.fused_moe(x, packed, gates, ids.where(ids < 0, ids + 2), expert_map=local)
    assert same_bits(mapped, result)
    assert not cutegen.fused_moe(x, packed, gates, torch.full_like(ids, -1)).any()


@pytest.mark.parametrize(("experts", "top_k"), [(1024, 19), (1, 1)])
def test_a_thousand_experts_or_one(experts, top_k):
    packed = pack(BF16, layer := layer_of(BF16, experts, 40, 8))
    for tokens in (13, 300):
        x, gates, ids = moe_inputs(tokens, experts, 40, top_k)
        check(cutegen.fused_moe(x, packed, gates, ids), BF16, x, layer, gates, ids)


@each_operand
def test_a_tokens_bits_do_not_depend_on_its_batch(operand):
    packed, (x, gates, ids) = pack(operand, layer_of(operand)), moe_inputs(1200)
    whole = cutegen.fused_moe(x, packed, gates, ids)
    for count in (1200, 140, 60, 1):
        some = torch.randperm(1200, device="cuda")[:count]
        assert same_bits(cutegen.fused_moe(x[some], packed, gates[some], ids[some]), whole[some])
    assert cutegen.fused_moe(x[:0], packed, gates[:0], ids[:0]).shape == (0, 512)
    assert same_bits(cutegen.fused_moe(x.T.contiguous().T, packed, gates, ids), whole)
    assert same_bits(cutegen.fused_moe(x, packed, gates, ids, out=x), whole)


@pytest.mark.parametrize("tokens", [5, 300])
def test_a_graph_follows_new_routes_and_reloaded_weights(tokens):
    packed = pack(INT8, layer_of(INT8), activation_scales=(1.0, 1.0))
    (x, gates, ids), graph, scales = moe_inputs(tokens), torch.cuda.CUDAGraph(), (0.03, 0.03)
    with torch.cuda.graph(graph):
        out = cutegen.fused_moe(x, packed, gates, ids)
    packed.copy_(pack(INT8, layer := layer_of(INT8, seed=1), activation_scales=scales))
    ids[:, 0] = 3
    graph.replay()
    check(out, INT8, x, layer, gates, ids, scales)


@pytest.mark.parametrize("graphs", [False, True], ids=["streams", "graphs"])
def test_layers_that_overlap_share_no_counter(graphs):
    packed, (x, gates, ids) = pack(E4M3, layer_of(E4M3)), moe_inputs(2000)
    with cutegen.configure(sm_count=20):
        assert_overlapping_runs_agree(lambda: cutegen.fused_moe(x, packed, gates, ids), graphs)


@pytest.mark.parametrize("tokens", [4, 200])
@pytest.mark.parametrize("operand", [BF16, INT8], ids=str)
def test_waits_for_a_predecessor_that_signals_early(operand, tokens):
    options = {"activation_scales": (0.03, 0.03)} if operand == INT8 else {}
    bias = torch.randn(8, 512, device="cuda")
    packed = pack(operand, layer_of(operand), down_bias=bias, **options)
    x, gates, ids = moe_inputs(tokens)
    expected = cutegen.fused_moe(x, packed, gates, ids)
    for tensor in (x, gates, ids, *(t for t in packed.state_dict().values() if t.is_cuda)):
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.fused_moe(x, packed, gates, ids), expected)


@pytest.mark.parametrize("operand", [BF16, E4M3], ids=str)
def test_opcheck_and_torch_compile(operand):
    packed, (x, gates, ids) = pack(operand, layer_of(operand)), moe_inputs(40)

    def model(x):
        y = cutegen.fused_moe(x, packed, gates, ids)
        return cutegen.fused_moe(y, packed, gates, ids, out=torch.empty_like(x))

    assert_traceable(model, x, ops=2)
