"""rms_norm and moe_route against fp64, and against the ops that they fuse."""

import fused
import pytest
import torch
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from promises import assert_overlapping_runs_agree, assert_traceable, kernels_launched

import cutegen
from cutegen import Router

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCKS = {"out_dtype": E4M3, "block_scales": True}


def normal(*shape, dtype=BF16, std=1.0):
    return (torch.randn(shape, device="cuda") * std).to(dtype)


def inputs(tokens, hidden, dtype=BF16):
    """Return x, a norm's weight and a residual. The rows of x have NaN between them."""
    torch.manual_seed(tokens + hidden)
    x = torch.full((tokens, hidden + 24), torch.nan, device="cuda", dtype=dtype)[:, 8:-16]
    x.copy_(normal(tokens, hidden) * 4 ** normal(tokens, 1))
    return x, 1 + normal(hidden, dtype=dtype, std=0.3), normal(tokens, hidden, dtype=dtype)


def assert_rounded_once(result, expected):
    info = torch.finfo(result.dtype)
    atol = info.smallest_normal * info.eps
    torch.testing.assert_close(result.double(), expected, rtol=0.501 * info.eps, atol=atol)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(BF16, [8, 200, 2048, 2056, 7168, 16384, 32768]), (FP16, [576])]
)
def test_the_norm_is_rounded_once(dtype, sizes):
    for hidden in sizes:
        for tokens in (0, 1, 37):
            x, weight, residual = inputs(tokens, hidden, dtype)
            y, h = cutegen.rms_norm(x, weight, eps=0.01, residual=residual)
            assert same_bits(h, x + residual)
            assert_rounded_once(y, fused.normalized(h, weight, 0.01))
            assert same_bits(cutegen.rms_norm(h, weight, eps=0.01), y)


@pytest.mark.parametrize("hidden", [208, 7168])
def test_a_quantized_result_has_the_quantizers_bits(hidden):
    x, weight, _ = inputs(19, hidden)
    x[3], weight[5] = 0, 300
    y = cutegen.rms_norm(x, weight)
    for power_of_two in (False, True):
        results = cutegen.rms_norm(x, weight, **BLOCKS, power_of_two=power_of_two)
        expected = cutegen.quantize_fp8(y, power_of_two=power_of_two)
        assert same_bits(results[0], expected[0]) and torch.equal(results[1], expected[1])
    for dtype in (E4M3, torch.int8):
        for static in (None, torch.tensor([0.02], device="cuda")):
            codes, scale = cutegen.rms_norm(x, weight, out_dtype=dtype, static_scale=static)
            expected = cutegen.scaled_quantize(y, dtype, scale=static)
            assert same_bits(codes, expected[0]) and torch.equal(scale, expected[1].expand(19, 1))


@pytest.mark.parametrize("options", [{}, BLOCKS, {"out_dtype": E4M3}, {"out_dtype": torch.int8}])
def test_a_nan_reaches_its_own_token_only(options):
    x, weight, residual = inputs(3, 256)
    x[1, 7] = torch.nan
    y, *scale, _ = cutegen.rms_norm(x, weight, residual=residual, **options)
    values = y.float() * (scale[0][:, :1] if scale else 1)
    assert values[1].isnan().all() and values[::2].isfinite().all()


def test_out_may_be_an_input_or_any_view():
    x, weight, residual = inputs(9, 200)
    expected = cutegen.rms_norm(x, weight, residual=residual)
    for name in ("x", "residual"):
        given = {"x": x.clone(), "residual": residual.clone()}
        results = cutegen.rms_norm(weight=weight, **given, out=given[name])
        assert results[0] is given[name] and all(map(same_bits, results, expected))
    out, buffer = framed(torch.zeros_like(residual))
    cutegen.rms_norm(x.T.contiguous().T, weight, residual=residual, out=out)
    assert torch.equal(out, expected[0]) and frame_is_intact(buffer)


def routers(hidden):
    def weight(experts):
        return normal(experts, hidden, std=hidden**-0.5)

    def bias(experts):
        return normal(experts, dtype=FP32, std=0.2)

    v3 = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "shared_experts": 1}
    return [
        Router(weight(128), 8, renormalize=True),
        Router(weight(256), 8, **v3, selection_bias=bias(256), groups=8, top_groups=4),
        Router(weight(160), 6, groups=8, top_groups=3, scale=16.0),
        Router(weight(120), 5, **v3, selection_bias=bias(120), groups=3, top_groups=2),
        Router(weight(30), 30, bias=bias(30), shared_experts=2),
        Router(weight(1), 1),
        Router(weight(16), 2, selection_bias=bias(16), groups=16, top_groups=5),
        Router(weight(1024), 16, scoring="sigmoid", selection_bias=bias(1024)),
    ]


def assert_routed(results, x, router, error):
    """The chosen experts are the best to within the logits' `error`, and have the right weights."""
    (weights, ids), (scores, merits) = results, fused.scores_and_merits(x, router)
    expected, top_k = fused.routed(x, router), router.top_k
    assert all(
        torch.equal(a[:, top_k:], b[:, top_k:]) for a, b in zip(results, expected, strict=True)
    )
    ids = ids[:, :top_k].long()
    assert (ids.sort().values.diff() > 0).all()
    shortfall = merits.gather(1, expected[1][:, :top_k].long()) - merits.gather(1, ids)
    other_group = shortfall.isinf().any(1)  # two groups can be as close as two experts
    assert other_group.sum() <= 10 * error * len(x)
    assert (shortfall[~other_group].abs() <= error).all()
    wanted = fused.weights_of(scores, ids, router)
    torch.testing.assert_close(weights[:, :top_k].double(), wanted, rtol=error, atol=1e-30)


@pytest.mark.parametrize("hidden", [200, 2056, 7168])
def test_the_router_chooses_the_best_experts(hidden):
    x = normal(1500, hidden)
    for router in routers(hidden):
        whole = cutegen.moe_route(x, router)
        assert_routed(whole, x, router, error=1e-4)
        for tokens in (0, 1, 9, 130):  # these take the other tile config, or other grids
            part = cutegen.moe_route(x[1500 - tokens :], router)
            assert all(same_bits(a, b[1500 - tokens :]) for a, b in zip(part, whole, strict=True))


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_ties_between_given_logits_go_to_the_lowest_index(dtype):
    for experts, options in ((128, {}), (96, {"groups": 6, "top_groups": 2}), (200, {})):
        logits = torch.randint(-2, 3, (experts, 77), device="cuda").to(dtype).T
        logits[::2] *= -1  # it makes negative zeros
        router = Router(None, 8, **options)
        results, expected = cutegen.moe_route(logits, router), fused.routed(logits, router)
        assert torch.equal(results[1], expected[1])
        torch.testing.assert_close(results[0], expected[0])


def test_nan_ranks_last_and_padding_gets_no_expert():
    logits = normal(4, 40, dtype=FP32)
    logits[0, 3:], logits[1], logits[2, 1:] = torch.nan, torch.nan, -torch.inf
    is_padding = torch.tensor([False, False, False, True], device="cuda")
    router = Router(None, 4, scoring="sigmoid", shared_experts=1)
    weights, ids = cutegen.moe_route(logits, router, is_padding=is_padding)
    assert ids[0].tolist() == [*logits[0, :3].argsort(descending=True).tolist(), 3, 40]
    assert ids[1:].tolist() == [[0, 1, 2, 3, 40], [0, 1, 2, 3, 40], [-1] * 5]
    assert weights[1, :4].isnan().all() and not weights[3].any() and not weights[2, 1:4].any()


@pytest.mark.parametrize(("hidden", "options"), [(2048, {}), (7168, BLOCKS), (18432, {})])
def test_a_norm_with_a_router_gives_both_results(hidden, options):
    x, weight, residual = inputs(1200, hidden)
    is_padding = torch.arange(1200, device="cuda") >= 1190
    x[1190:] = torch.nan
    plain = cutegen.rms_norm(x, weight, residual=residual, **options)
    exact = fused.normalized(x + residual, weight, 1e-6)[:1190]
    for router in routers(hidden):
        given = {"router": router, **options}
        *results, weights, ids = whole = cutegen.rms_norm(
            x, weight, residual=residual, is_padding=is_padding, **given
        )
        assert all(
            same_bits(a[:1190].contiguous(), b[:1190].contiguous())
            for a, b in zip(results, plain, strict=True)
        )
        assert_routed((weights[:1190], ids[:1190]), exact, router, error=0.02)
        assert (ids[1190:] == -1).all() and not weights[1190:].any()
        for rows in (slice(5, 6), slice(200), slice(1190)):  # each takes other kernels
            summed = (x + residual)[rows]
            for part in (
                cutegen.rms_norm(x[rows], weight, residual=residual[rows], **given),
                cutegen.rms_norm(summed, weight, **given, out=None if options else summed),
            ):
                assert all(
                    same_bits(a, b[rows]) for a, b in zip(part[-2:], whole[-2:], strict=True)
                )


@pytest.mark.own_target
def test_the_launches():
    (x, weight, residual), router = inputs(5, 2048), routers(2048)[0]
    counts = [
        len(
            kernels_launched(
                lambda x=x, extra=extra: cutegen.rms_norm(x, weight, **BLOCKS, **extra)
            )
        )
        for extra in ({"residual": residual}, {"residual": residual, "router": router})
    ]
    assert counts == [1, 2]


@pytest.mark.parametrize("late", ["x", "residual", "weight", "router", "bias"])
def test_every_input_may_come_from_a_predecessor_that_signalled_early(late):
    x, weight, residual = inputs(5, 2048)
    given = {"x": x.contiguous(), "weight": weight, "residual": residual}
    given |= {"router": normal(256, 2048, std=0.02), "bias": normal(256, dtype=FP32)}

    def call(x, weight, residual, router, bias):
        router = Router(router, 8, selection_bias=bias)
        return cutegen.rms_norm(x, weight, residual=residual, router=router)

    expected, stale = call(**given), torch.zeros_like(given[late])
    for constant_weights in {False, late in ("x", "residual")}:
        with cutegen.override(constant_weights=constant_weights):
            call(**given)
            write_late(stale.zero_(), given[late])
            assert all(map(same_bits, call(**given | {late: stale}), expected))


@pytest.mark.own_target
def test_they_are_traceable_and_may_overlap():
    (x, weight, residual), router = inputs(7, 2048), routers(2048)[1]

    def model(x, residual):
        y, h = cutegen.rms_norm(x, weight, residual=residual)
        *_, weights, ids = cutegen.rms_norm(h, weight, router=router)
        return torch.cat([y.float(), weights, ids, *cutegen.moe_route(y, router)], 1)

    assert_traceable(model, x.contiguous(), residual, ops=3)
    assert_overlapping_runs_agree(lambda: model(x, residual), graphs=1)
