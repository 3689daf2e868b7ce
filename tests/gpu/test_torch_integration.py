"""The ops as torch sees them: opcheck, torch.compile and autograd."""

from inspect import signature

import indexer
import pytest
import torch
import weights
from heads import padded
from operands import E4M3, exact, product, random, same_bits
from torch.autograd import forward_ad
from weights import moe_inputs

import cutegen
import cutegen.ops

pytestmark = pytest.mark.gpu


def test_opcheck():
    ops = torch.ops.cutegen
    operands, bias = random(24, 256, 384), torch.randn(256, device="cuda").bfloat16()
    x, out = torch.randn(3, 70, 384, device="cuda"), torch.zeros(24, 256, device="cuda").bfloat16()
    for op, arguments in [
        (ops.blockwise_gemm, (*operands, None, torch.bfloat16)),
        (ops.blockwise_gemm, (*operands, bias, torch.bfloat16)),
        (ops.blockwise_gemm_out, (out, *operands, None, True)),
        (ops.quantize_fp8, (x, 1, False, True)),
        (ops.quantize_fp8, (x, 128, False, False)),
        (ops.quantize_fp8_out, (torch.zeros_like(x, dtype=E4M3), x, 1, False, False)),
    ]:
        # opcheck's schema test cannot compare FP8 tensors, so it gets their bytes.
        raw = [x.view(torch.uint8) if getattr(x, "dtype", None) == E4M3 else x for x in arguments]
        results = torch.library.opcheck(op.default, raw)
        others = [name for name in results if name != "test_schema"]
        again = torch.library.opcheck(op.default, arguments, test_utils=others)
        assert {*results.values(), *again.values()} == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(dynamic):
    weight = cutegen.quantize_fp8(torch.randn(256, 384, device="cuda"), block=(128, 128))
    bias = torch.randn(256, device="cuda").bfloat16()

    def layer(x, residual):
        a = cutegen.quantize_fp8(x * 2, scale_layout="column_major")
        cutegen.blockwise_gemm(*a, *weight, accumulate=True, out=residual)
        return cutegen.blockwise_gemm(*a, *weight, bias=bias) * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for m in (5, 83):
        x = torch.randn(m, 384, device="cuda")
        residuals = torch.ones(2, m, 256, device="cuda").bfloat16()
        ours, theirs = residuals[0].clone(), residuals[1].clone()
        assert same_bits(compiled(x, ours), layer(x, theirs))
        assert same_bits(ours, theirs)


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_works_with_parameters_and_backward_raises(compiled):
    operands = exact(4, 64, 128)
    bias = torch.nn.Parameter(torch.ones(64, device="cuda").bfloat16())
    run = cutegen.blockwise_gemm
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    out = run(*operands, bias=bias)
    assert torch.equal(out, (product(*operands) + 1).bfloat16())
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


def test_quantize_has_no_backward():
    _, scale = cutegen.quantize_fp8(torch.ones(2, 128, device="cuda", requires_grad=True))
    with pytest.raises(NotImplementedError, match="forward only"):
        scale.sum().backward()


def test_writing_to_out_is_visible_to_autograd():
    operands, out = exact(4, 64, 128), torch.ones(4, 64, device="cuda").bfloat16()
    weight = torch.ones_like(out, requires_grad=True)
    loss = (out * weight).sum()
    cutegen.blockwise_gemm(*operands, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="forward only"):
        cutegen.blockwise_gemm(*operands, out=weight)
    with torch.inference_mode():
        assert torch.equal(cutegen.blockwise_gemm(*operands, out=torch.empty_like(out)), out)


@pytest.mark.own_target
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_append_writes_each_half_of_one_layers_pool(side, dynamic):
    def append(pool, k, v, slots):
        cutegen.append_kv(k, v, *pool.unbind(side), slots)

    torch.compiler.reset()
    compiled = torch.compile(append, fullgraph=True, dynamic=dynamic)
    (k, v), slots = torch.randn(2, 8, 4, 128, device="cuda").bfloat16(), torch.arange(8).cuda() * 9
    for pages, layer in ((40, 1), (50, 2), (60, 0)):
        shape = (3, pages, 2, 16, 4, 128) if side else (3, 2, pages, 16, 4, 128)
        got, wanted = (k.new_zeros(shape) for _ in range(2))
        append(wanted[layer], k, v, slots), compiled(got[layer], k, v, slots)
        assert torch.equal(got, wanted)


def _calls_with_out(tokens):
    """Every op that takes `out=`, on inputs with this many tokens."""
    operands, (q, k, v) = random(tokens, 256, 384), padded(1, tokens, 64)
    (x, gates, ids), offsets = moe_inputs(tokens), torch.tensor([0, tokens], device="cuda")
    sizes = (256, x.shape[1]), (256, x.shape[1]), (x.shape[1], 256)
    layer = [weights.exact("int4g128", 8, n, columns) for n, columns in sizes]
    dense, parts = weights.exact("int4g128", *sizes[0]), cutegen.attention(q, k, v, return_lse=True)
    routing = cutegen.moe_align(ids, 8, 16)
    table, lengths = torch.zeros(1, 1, device="cuda").int(), torch.tensor([64], device="cuda")
    a, a_scale, b, b_scale = operands
    return {
        "quantize_fp8": ((x,), {}),
        "blockwise_gemm": (operands, {}),
        "scaled_quantize": ((x,), {}),
        "scaled_gemm": ((a, a_scale[:, :1], b, 0.5), {}),
        "grouped_blockwise_gemm": ((a, a_scale, b[None], b_scale[None]), {"offsets": offsets}),
        "attention": ((q, k, v), {}),
        "paged_attention": ((q, k, v, table, lengths), {}),
        "kvcache_attention": ((q, k, v, lengths), {}),
        "merge_attention": ((*parts, *parts), {}),
        "marlin_gemm": ((x, cutegen.pack_weight(dense)), {}),
        "marlin_moe_gemm": (
            (x, cutegen.pack_weight(layer[0]), *routing),
            {"block_size": 16, "top_k": ids.shape[1]},
        ),
        "fused_moe": ((x, cutegen.pack_experts(*layer), gates, ids), {}),
    }


def _latent_calls_with_out(tokens):
    """The latent and indexer ops that take `out=`."""
    cache, q = (torch.randn(n, 16, 576, device="cuda").bfloat16() for n in (4, tokens))
    table = torch.arange(4, device="cuda").int().repeat(tokens, 1)
    lengths, scale = torch.full_like(table[:, 0], 64), {"scale": 0.05}
    *scored, key_scales, _ = indexer.contiguous([64] * tokens, 64).arguments.values()
    narrow_q, narrow_cache = (x[..., :128].contiguous() for x in (q[:, :4], cache))
    rotation = narrow_q, narrow_q[..., 0], lengths, torch.randn(65, 64, device="cuda")
    return {
        "latent_attention": ((q[:, None], cache, table, lengths), scale),
        "sparse_attention": ((q, cache, table), scale),
        "gather_latent": ((cache, table), {}),
        "index_logits": (scored, {"key_scales": key_scales, "max_keys": 64}),
        "index_topk": ((*scored, 8), {"key_scales": key_scales}),
        "topk_indices": ((torch.randn(tokens, 64, device="cuda"), lengths, 8), {}),
        "index_blocks": ((narrow_q, narrow_cache, table, lengths, 2), {"block_size": 16}),
        "rope_index_queries": (rotation, {}),
    }


def _fused_calls_with_out(tokens):
    def normal(*shape):
        return torch.randn(shape, device="cuda").bfloat16()

    x, q, slots = normal(tokens, 512), normal(tokens, 4, 64), torch.arange(tokens, device="cuda")
    angles, k = (slots, normal(64, 64)), q[:, :1]
    mlp = cutegen.pack_experts(*[weights.exact("int4g128", 512, 512)] * 3)
    return {
        "rms_norm": ((x, normal(512)), {}),
        "moe_route": ((x, cutegen.Router(normal(16, 512), 4)), {}),
        "rope_append_kv": (
            (q, k, k, *angles, normal(4, 16, 1, 64), normal(4, 16, 1, 64), slots),
            {},
        ),
        "rope_append_latent": ((q, x, k[:, 0], *angles, normal(4, 16, 576), slots), {}),
        "project_heads": ((q, normal(4, 32, 64)), {}),
        "fused_mlp": ((x, mlp), {}),
    }


def _first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.own_target
@pytest.mark.parametrize(
    "name",
    [x for x in cutegen.ops.__all__ if "out" in signature(getattr(cutegen, x)).parameters],
)
def test_a_compiled_op_writes_to_a_view_whose_offset_is_symbolic(name):
    op = getattr(cutegen, name)

    def write(both, *arguments):
        op(*arguments, **options, out=both[1])

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True)
    for tokens in (5, 24, 37):  # the second size makes the graph dynamic
        calls = _calls_with_out(tokens) | _latent_calls_with_out(tokens)
        arguments, options = (calls | _fused_calls_with_out(tokens))[name]
        expected = _first(op(*arguments, **options))
        both = torch.zeros(2, *expected.shape, device="cuda").to(expected.dtype)
        compiled(both, *arguments)
        assert same_bits(both[1], expected) and not both[0].float().any()


@pytest.mark.own_target
def test_negated_views_and_tangents_are_never_dropped():
    q, k, v = padded(1, 40, 64)
    assert same_bits(cutegen.attention(q, k, torch._neg_view(v)), cutegen.attention(q, k, -v))
    with pytest.raises(cutegen.ArgumentError, match="out is a lazily negated view"):
        cutegen.attention(q, k, v, out=torch._neg_view(torch.empty_like(q)))
    with forward_ad.dual_level(), pytest.raises(cutegen.ArgumentError, match="v has a forward"):
        cutegen.attention(q, k, forward_ad.make_dual(v, v))
