"""The ops as torch sees them: opcheck, torch.compile and autograd."""

import pytest
import torch
from operands import E4M3, exact, product, random, same_bits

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
