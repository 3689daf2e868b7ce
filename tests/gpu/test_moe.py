"""moe_align and fused_moe."""

import contextvars

import pytest
import torch
import weights
from late_writer import write_late
from operands import same_bits
from promises import assert_threads_may_share_a_stream, assert_traceable, reset_peak_memory
from weights import experts_of, moe_inputs, poison_free_memory

import cutegen
from cutegen.archs.arch import Feature
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.problem import MarlinProblem
from cutegen.emitters.moe import steps
from cutegen.jit import kernels

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
both_routings = pytest.mark.parametrize("tokens", [1, 150], ids=["direct", "sorted"])


def check(result, x, layer, gates, ids, **options):
    plain, expected = (
        weights.layer(x, layer, gates, ids, t, **options) for t in (x.dtype, torch.float64)
    )
    weights.assert_as_good_as_torch(result, plain, expected)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "block"),
    [
        (0, 2, 4, 8),
        (1, 8, 256, 16),
        (37, 3, 5, 48),
        (700, 8, 1024, 64),
        (20000, 8, 8, 128),
        (9, 1, 1, 1),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_align_is_a_stable_sort_in_vllms_layout(tokens, top_k, experts, block, mapped):
    ids = torch.randint(-1, experts * (1 + mapped) + 1, (tokens, top_k), device="cuda")
    local = torch.randperm(2 * experts) - experts if mapped else torch.arange(experts)
    poison_free_memory()
    options = {"expert_map": local.cuda()} if mapped else {}
    sorted_ids, expert_ids, total = cutegen.moe_align(
        ids if mapped else ids.int(), experts, block, **options
    )
    rows, table, by_expert = tokens * top_k, [*local.tolist(), -1], {}
    for row, choice in enumerate(ids.flatten().tolist()):
        by_expert.setdefault(table[choice], []).append(row)
    slots, blocks = [], []
    for expert in sorted(key for key in by_expert if key >= 0):
        slots += by_expert[expert] + [rows] * (-len(by_expert[expert]) % block)
        blocks += [expert] * (len(slots) // block - len(blocks))
    assert total.tolist() == [len(slots)]
    assert sorted_ids.tolist() == slots + [rows] * (len(sorted_ids) - len(slots))
    assert expert_ids.tolist() == blocks + [-1] * (-(-len(sorted_ids) // block) - len(blocks))


def test_the_layers_own_sort_fills_an_experts_blocks_alike(monkeypatch):
    def sort_as_the_layer_does(planner, assignments, experts, outputs):
        sort(planner, assignments, experts, outputs | {"grain": 16})

    sort = steps.sort
    monkeypatch.setattr(steps, "sort", sort_as_the_layer_does)
    heights = [[96, 91], [], [144], [80, 65], [3], [128, 128, 128, 128], [144] * 9 + [1]]
    ids = torch.cat([torch.full((sum(each),), e) for e, each in enumerate(heights)])
    ids = ids[torch.randperm(len(ids))].cuda()
    poison_free_memory()
    with kernels.forcing(lambda problem, machine: None):  # so that no later call keeps this plan
        sorted_ids, experts, total = cutegen.moe_align(ids[:, None], len(heights), 144)
    listed = [(e, height) for e, each in enumerate(heights) for height in each]
    blocks = ids.argsort(stable=True).split([height for _, height in listed])
    slots = [row for x in blocks for row in x.tolist() + [len(ids)] * (144 - len(x))]
    assert total.tolist() == [len(slots)]
    assert sorted_ids.tolist() == slots + [len(ids)] * (len(sorted_ids) - len(slots))
    assert experts[: len(listed)].tolist() == [e for e, _ in listed]


@pytest.mark.parametrize("tokens", [1, 3, 40, 150, 1500])
@pytest.mark.also_in_dsl
def test_the_layer_at_any_token_count(tokens):
    layer, (x, gates, ids) = experts_of(), moe_inputs(tokens)
    packed = cutegen.pack_experts(*layer)
    poison_free_memory()
    check(cutegen.fused_moe(x, packed, gates, ids), x, layer, gates, ids)
    assert cutegen.fused_moe(x[:0], packed, gates[:0], ids[:0]).shape == (0, 512)


@pytest.mark.parametrize("sm_count", [1, 7])
@pytest.mark.parametrize("tokens", [40, 1500])
@pytest.mark.also_in_dsl
def test_few_ctas_take_many_uneven_tiles_long_and_short(tokens, sm_count):
    layer, (x, gates, ids) = experts_of(hidden=2048), moe_inputs(tokens, hidden=2048)
    packed, ids[::2, 0] = cutegen.pack_experts(*layer), 3
    with cutegen.configure(sm_count=sm_count):
        for _ in range(2):  # the second finds the counters at zero
            poison_free_memory()
            check(cutegen.fused_moe(x, packed, gates, ids), x, layer, gates, ids)


@pytest.mark.parametrize("sorts", [False, True], ids=["direct", "sorted"])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("int4", BF16), ("int4", torch.float16), ("mxfp4", BF16), ("nvfp4", torch.float16)],
    ids=str,
)
def test_every_tile_config_gives_a_layer_the_same_bits(monkeypatch, forced, format, dtype, sorts):
    layer = experts_of(format, hidden=1152, inner=192)
    packed, (x, gates, ids) = cutegen.pack_experts(*layer), moe_inputs(45, hidden=1152, dtype=dtype)
    monkeypatch.setattr(choose, "choose_block_rows", lambda *_: 16 * sorts)
    results = []
    for index in range(5):

        def nth(problem, machine, index=index):
            choices = choose.ranked(problem, machine)
            return choices[index % len(choices)]

        forced(MarlinProblem, nth)
        poison_free_memory()
        with cutegen.override(batch_invariant=True, sm_count=5):
            results.append(cutegen.fused_moe(x, packed, gates, ids))
    check(results[0], x, layer, gates, ids)
    assert all(same_bits(result, results[0]) for result in results)


@both_routings
@pytest.mark.parametrize(
    ("format", "dtype", "activation", "gated", "on_input"),
    [("mxfp4", BF16, "swigluoai", True, False), ("int8", torch.float16, "gelu", True, True),
     ("int4", BF16, "relu2", False, False), ("mxfp4", BF16, "swiglu2.5", True, False),
     ("mxfp4", BF16, "situ", True, False), ("mxfp4", BF16, "gelu_tanh", True, False),
     ("int4", torch.float16, "gelu", True, True), ("int4", BF16, "swigluoai", True, False)],
)  # fmt: skip
@pytest.mark.also_in_dsl(when=lambda x: x.format == "int4")
def test_activations_and_biases_at_odd_widths(tokens, format, dtype, activation, gated, on_input):
    layer, (x, gates, ids) = (
        experts_of(format, hidden=360, inner=203),
        moe_inputs(tokens, hidden=360, dtype=dtype),
    )
    biases = [5 * torch.randn(8, n, device="cuda").to(dtype) for n in (203, 203, 360)]
    if not gated:
        layer[0] = biases[0] = None
    packed = cutegen.pack_experts(
        *layer, **dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    )
    poison_free_memory()
    out = cutegen.fused_moe(
        x, packed, gates, ids, activation=activation, router_weight_on_input=on_input
    )
    check(out, x, layer, gates, ids, activation=activation, biases=biases, on_input=on_input)


def test_nvfp4_gate_and_up_keep_their_own_global_scales():
    layer, (x, gates, ids) = experts_of("nvfp4"), moe_inputs(1)
    layer[1].global_scale *= 37
    check(cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids), x, layer, gates, ids)


@both_routings
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.also_in_dsl(when=lambda x: not x.act_order)
def test_a_tensor_parallel_shard_that_cuts_groups(tokens, act_order):
    layer, (x, gates, ids) = experts_of(inner=640), moe_inputs(tokens)
    if act_order:
        orders = [weights.shuffled_groups(8, k, group=128) for k in (512, 512, 640)]
        layer = [
            cutegen.QuantizedWeight("int4", w.codes, w.scales, g_idx=g)
            for w, g in zip(layer, orders, strict=True)
        ]
    layer = [weight.shard(dim, 232, 464) for weight, dim in zip(layer, (1, 1, 2), strict=True)]
    check(cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids), x, layer, gates, ids)


def test_a_shard_whose_blocks_hold_more_groups_than_one_window():
    layer, (x, gates, ids) = experts_of(inner=256), moe_inputs(40)
    down = weights.ordered("int4g32zint", 8, 512, 4096).shard(2, 0, 256)
    packed = cutegen.pack_experts(*layer[:2], down)
    assert "down.order" in packed.state_dict()
    check(cutegen.fused_moe(x, packed, gates, ids), x, [*layer[:2], down], gates, ids)


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.also_in_dsl
def test_routes_to_nowhere_and_twice_to_one_expert(repeats):
    packed, x = cutegen.pack_experts(*experts_of()), moe_inputs(1)[0].expand(repeats, -1)
    expert_map = torch.tensor([-1, 5, -1, 0], device="cuda")

    def run(route, **options):
        poison_free_memory()
        ids = torch.tensor([route], device="cuda").expand(repeats, -1)
        return cutegen.fused_moe(
            x, packed, torch.ones_like(ids, dtype=torch.float32), ids, **options
        )

    with cutegen.configure(batch_invariant=True):
        one = run([5, -1])
        assert one.any()
        assert torch.equal(run([5, 5]), 2 * one)
        assert torch.equal(run([1, 2], expert_map=expert_map), one)
        for nothing in (run([-1, -1]), run([8, 1 << 30]), run([0, 4], expert_map=expert_map)):
            assert not nothing.any()


@pytest.mark.also_in_dsl
def test_a_thousand_experts():
    layer, (x, gates, ids) = (
        experts_of(experts=1024, hidden=256, inner=256),
        moe_inputs(60, 1024, 256, 8),
    )
    check(cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids), x, layer, gates, ids)


@pytest.mark.also_in_dsl
def test_the_same_bits_again_and_with_batch_invariance_per_token(target):
    packed, (x, gates, ids) = (
        cutegen.pack_experts(*experts_of(hidden=2048)),
        moe_inputs(1500, hidden=2048),
    )

    def run(rows):
        return cutegen.fused_moe(x[rows], packed, gates[rows], ids[rows])

    for rows in (slice(2), slice(None)):
        first = run(rows)
        assert all(same_bits(run(rows), first) for _ in range(100))
    shuffle = torch.randperm(1500, device="cuda")
    if Feature.CLUSTERS in target.features:  # stream-K cuts K by a tile's place in the order
        assert same_bits(run(shuffle), first[shuffle])
    with cutegen.configure(batch_invariant=True):
        whole, counts = run(slice(None)), (1, 5, 40, 150, 600, 1500)
        assert all(same_bits(run(shuffle[:m]), whole[shuffle[:m]]) for m in counts)


@both_routings
@pytest.mark.parametrize("copied", [False, True], ids=["replayed", "copied"])
def test_a_repeated_shape_follows_its_new_tensors(tokens, copied):
    """Router weights in bf16 and ids with gaps are copied by torch, which no replay would do."""
    for seed in range(3):
        layer, (x, gates, ids) = experts_of(seed=3 * seed), moe_inputs(tokens, seed=seed)
        if copied:
            gates, ids = gates.bfloat16(), ids.repeat(1, 2)[:, :2]
        packed = cutegen.pack_experts(*layer)
        expected = cutegen.fused_moe(x, packed, gates, ids)
        check(expected, x, layer, gates.float(), ids)
        for out in (torch.empty_like(x), x):
            assert same_bits(cutegen.fused_moe(x, packed, gates, ids, out=out), expected)


def test_threads_share_a_stream():
    packed, (x, gates, ids) = cutegen.pack_experts(*experts_of()), moe_inputs(150)
    with cutegen.configure(sm_count=8):
        settings = contextvars.copy_context()
    layer = cutegen.fused_moe, x, packed, gates, ids
    assert_threads_may_share_a_stream(lambda: settings.copy().run(*layer))


@pytest.mark.also_in_dsl
def test_one_layer_on_two_streams():
    packed, calls = cutegen.pack_experts(*experts_of()), [moe_inputs(1), moe_inputs(4096)]
    expected = [cutegen.fused_moe(x, packed, *routes) for x, *routes in calls]
    streams, wrong = [torch.cuda.Stream(), torch.cuda.Stream()], torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    for _ in range(1000):
        for index, (x, *routes) in enumerate(calls):
            with torch.cuda.stream(streams[index]):
                wrong[index] += (cutegen.fused_moe(x, packed, *routes) != expected[index]).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


@both_routings
@pytest.mark.also_in_dsl
def test_a_graph_serves_new_routes_and_reloaded_weights(tokens):
    packed, (x, gates, ids), graph = (
        cutegen.pack_experts(*experts_of()),
        moe_inputs(tokens),
        torch.cuda.CUDAGraph(),
    )
    cutegen.fused_moe(x, packed, gates, ids)  # a skip within the capture would fail later tests
    with torch.cuda.graph(graph):
        out = cutegen.fused_moe(x, packed, gates, ids)
    layer = experts_of(seed=10)
    packed.copy_(cutegen.pack_experts(*layer))
    for new_ids in (7 - ids, torch.full_like(ids, 3)):
        ids.copy_(new_ids)
        graph.replay()
        check(out, x, layer, gates, ids)


@both_routings
@pytest.mark.also_in_dsl
def test_waits_for_a_predecessor_that_signals_early(tokens):
    packed, (x, gates, ids) = cutegen.pack_experts(*experts_of()), moe_inputs(tokens)
    expected = cutegen.fused_moe(x, packed, gates, ids)
    for tensor in (x, gates, ids, *(t for t in packed.state_dict().values() if t.is_cuda)):
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.fused_moe(x, packed, gates, ids), expected)


def test_temporary_memory_is_two_activations():
    packed, (x, gates, ids) = cutegen.pack_experts(*experts_of()), moe_inputs(16384)
    reset_peak_memory()
    cutegen.fused_moe(x, packed, gates, ids, out=x)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 2 * ids.numel() * (512 + 256) + (4 << 20)


def test_opcheck_and_torch_compile():
    layer, (x, gates, ids) = experts_of(), moe_inputs(40)
    packed, stacked = cutegen.pack_experts(*layer), cutegen.pack_weight(layer[0])
    dense = cutegen.pack_weight(weights.normal("int4", 512, 512))

    def model(x):
        y = cutegen.fused_moe(cutegen.marlin_gemm(x, dense), packed, gates, ids)
        cutegen.fused_moe(
            x, packed, gates, ids, out=cutegen.marlin_gemm(x, dense, out=torch.empty_like(x))
        )
        return cutegen.marlin_moe_gemm(
            y, stacked, *cutegen.moe_align(ids, 8, 16), block_size=16, top_k=2
        )

    assert_traceable(model, x, ops=6)
    with pytest.raises(NotImplementedError, match="forward only"):
        cutegen.fused_moe(x.requires_grad_(), packed, gates, ids).sum().backward()
