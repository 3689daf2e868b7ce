"""rope_append_kv, rope_append_latent and project_heads against fp64 and the ops that they fuse."""

import fused
import pytest
import torch
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from promises import assert_traceable, kernels_launched

import cutegen

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PAGES, PAGE_SIZE = 7, 48


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def integers(*shape, dtype=BF16):
    return torch.randint(-8, 9, shape, device="cuda").to(dtype)


def places(tokens):
    """Return positions and slots. The first token is padding, and the second is out of range."""
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:tokens]
    slots[:1], slots[1:2] = -1, 1 << 32
    return torch.randint(50, (tokens,), device="cuda"), slots


def projections(draw, tokens, heads, kv_heads, dim, dim_v, dtype=BF16):
    """Return Q, K and V as they lie in a fused GEMM's result."""
    widths = [heads * dim, kv_heads * dim, kv_heads * dim_v]
    parts = draw(tokens, sum(widths), dtype=dtype).split(widths, 1)
    return [x.unflatten(1, (-1, d)) for x, d in zip(parts, (dim, dim, dim_v), strict=True)]


def caches(kv_heads, dims, dtype):
    shapes = ((PAGES, kv_heads, PAGE_SIZE, -(-dim // 16) * 16) for dim in dims)
    stored = [torch.full(shape, 3.0, device="cuda").to(dtype).transpose(1, 2) for shape in shapes]
    return [cache[..., :dim] for cache, dim in zip(stored, dims, strict=True)]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "table", "cache"),
    [(BF16, BF16, BF16), (FP16, FP32, E4M3), (BF16, BF16, torch.int8)],
    ids=str,
)
def test_rotations_of_small_integers_are_exact(dtype, table, cache, interleaved):
    shapes = [(1, 32, 4, 128, 128, 128), (37, 5, 1, 96, 64, 48), (300, 3, 3, 256, 256, 64)]
    for *sizes, rope_dim in [*shapes, (9, 2, 2, 16, 24, 16), (0, 8, 2, 64, 64, 64)]:
        q, k, v = projections(integers, *sizes, dtype)
        (positions, slots), cos_sin = places(len(q)), (integers(50, rope_dim) / 2).to(table)
        ours, theirs = (caches(sizes[2], sizes[3:], cache) for _ in range(2))
        scales = {"k_scale": torch.rand(sizes[2], device="cuda") + 0.5, "v_scale": 0.3}
        result = cutegen.rope_append_kv(
            q, k, v, positions, cos_sin, *ours, slots, interleaved=interleaved, **scales
        )
        q, k = (fused.rotated(x, cos_sin[positions], interleaved).to(dtype) for x in (q, k))
        cutegen.append_kv(k, v, *theirs, slots, **scales)
        assert torch.equal(result, q)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("norms", [("q_norm", "k_norm"), ("k_norm",)])
def test_the_norms_come_before_rope(norms):
    for dim in (128, 80):
        q, k, v = projections(normal, 33, 5, 2, dim, dim)
        (positions, slots), cos_sin = places(33), normal(50, 64)
        weights, pool = {name: normal(dim) for name in norms}, caches(2, (dim, dim), BF16)
        result = cutegen.rope_append_kv(
            q, k, v, positions, cos_sin, *pool, slots, eps=0.5, **weights
        )
        stored_k, stored_v = (x.flatten(0, 1)[slots[2:]] for x in pool)
        for name, x, found in (("q_norm", q, result[2:]), ("k_norm", k, stored_k)):
            expected = fused.normalized(x, weights.get(name), 0.5)
            expected = fused.rotated(expected, cos_sin[positions], False)[2:]
            torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-5)
        assert torch.equal(stored_v, v[2:])


def test_it_is_one_launch_in_place_and_rotates_nothing_outside_the_table():
    q, k, v = projections(normal, 4, 8, 2, 128, 128)
    positions = torch.tensor([-1, 50, 1 << 32, 7], device="cuda")
    others = positions, normal(50, 128), *caches(2, (128, 128), BF16), places(4)[1].int()
    before, expected = q.clone(), cutegen.rope_append_kv(q, k, v, *others)
    assert torch.equal(expected[:3], before[:3]) and not torch.equal(expected[3], before[3])
    assert cutegen.rope_append_kv(q, k, v, *others, out=q) is q and torch.equal(q, expected)
    assert len(kernels_launched(lambda: cutegen.rope_append_kv(q, k, v, *others, out=q))) == 1


@pytest.mark.parametrize(
    ("cache_format", "dtype", "dim", "width"),
    [(None, BF16, 576, 576), (None, E4M3, 320, 320), ("deepseek_v32", torch.uint8, 576, 656)],
    ids=str,
)
def test_a_latent_key_gets_the_bytes_of_append_latent(cache_format, dtype, dim, width):
    options = {"cache_format": cache_format} if cache_format else {"kv_scale": 0.7}
    for tokens, heads, weight in ((1, 16, True), (70, 128, True), (33, 3, False), (0, 16, True)):
        whole_q, weight = normal(tokens, heads, 192), normal(dim - 64) if weight else None
        _, latent, rope = normal(tokens, 256 + dim).split([256, dim - 64, 64], 1)
        (positions, slots), cos_sin = places(tokens), normal(50, 64)
        ours, theirs = torch.zeros(2, PAGES, PAGE_SIZE, width, device="cuda").to(dtype)
        before, q, angles = whole_q.clone(), whole_q[..., 128:], cos_sin[positions]
        given = q, latent, rope, positions, cos_sin, ours, slots
        _, key = cutegen.rope_append_latent(*given, norm_weight=weight, eps=0.5, out=q, **options)
        parts = (
            fused.normalized(latent, weight, 0.5),
            fused.rotated(rope[:, None], angles, True)[:, 0],
        )
        for found, expected in (
            (key, torch.cat(parts, 1)),
            (q, fused.rotated(before[..., 128:], angles, True)),
        ):
            torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-5)
        cutegen.append_latent(key, None, theirs, slots, **options)
        assert same_bits(ours, theirs) and torch.equal(whole_q[..., :128], before[..., :128])


@pytest.mark.parametrize(("heads", "n", "k"), [(16, 512, 128), (16, 128, 512), (3, 200, 136)])
def test_each_head_gets_its_own_weight(heads, n, k):
    weight = integers(heads, n + 8, k + 8)[:, 8:, 8:]
    for tokens in (0, 1, 13, 700):
        x = integers(tokens, heads, k + 64)[..., :k]
        out, buffer = framed(x.new_zeros(tokens, heads * n))
        expected = torch.einsum("thk,hnk->thn", x.double(), weight.double()).flatten(1).bfloat16()
        assert torch.equal(cutegen.project_heads(x, weight, out=out), expected)
        assert frame_is_intact(buffer)


def _layer():
    """Return the inputs of all three ops, and a function of them that gives all their results."""
    positions, slots = places(5)
    given = {"x": normal(5, 12, 128), "norm": normal(512), "weight": normal(8, 128, 128)}
    given |= {"positions": positions, "slots": slots, "cos_sin": normal(50, 64)}
    pool, cache = caches(2, (128, 128), BF16), normal(PAGES, PAGE_SIZE, 576).zero_()

    def layer(x, norm, weight, positions, slots, cos_sin):
        q, k, v = x.split([8, 2, 2], 1)
        norms = {"q_norm": norm[:128], "k_norm": norm[128:256]}
        yield lambda: cutegen.rope_append_kv(q, k, v, positions, cos_sin, *pool, slots, **norms)
        key = x.flatten(1)[:, :512], x[:, 5, :64], positions, cos_sin, cache, slots
        yield lambda: cutegen.rope_append_latent(q[..., :64], *key, norm_weight=norm)[1]
        yield lambda: cutegen.project_heads(q, weight)

    return given, layer


@pytest.mark.parametrize("late", ["x", "norm", "weight", "positions", "cos_sin"])
def test_every_input_may_come_from_a_predecessor_that_signalled_early(late):
    given, layer = _layer()
    stale = torch.zeros_like(given[late])
    for call, later in zip(layer(**given), layer(**given | {late: stale}), strict=True):
        for constant_weights in {False, late not in ("norm", "weight")}:
            with cutegen.override(constant_weights=constant_weights):
                expected = call()
                write_late(stale.zero_(), given[late])
                assert same_bits(later(), expected)


@pytest.mark.own_target
def test_they_are_traceable():
    given, layer = _layer()

    def model(*inputs):
        return torch.cat([call().flatten(1) for call in layer(*inputs)], 1)

    assert_traceable(model, *given.values(), ops=3)
