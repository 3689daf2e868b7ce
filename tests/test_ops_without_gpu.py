"""The ops' checks and shapes, on tensors that have no memory."""

import pytest
import torch
from operands import E4M3, exact
from torch._subclasses import FakeTensorMode
from tracing import traced

import cutegen
from cutegen.runtime import driver, launch


def empty(*shape, dtype=torch.float32, device="cuda:0"):
    return torch.empty(shape, dtype=dtype, device=device)


def operands():
    a, b = empty(83, 576, dtype=E4M3), empty(2112, 576, dtype=E4M3)
    return {"a": a, "a_scale": empty(83, 5), "b": b, "b_scale": empty(17, 5)}


@pytest.fixture
def _fake():
    with FakeTensorMode():
        yield


@pytest.mark.usefixtures("_fake")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"a": None}, "a is of type NoneType"),
        (lambda: {"b_scale": 1.0}, "b_scale is of type float"),
        (
            lambda: {"a": empty(83, 576, dtype=torch.bfloat16)},
            "a is torch.bfloat16; .* torch.float8_e4m3fn",
        ),
        (lambda: {"b": empty(2112, 576, dtype=torch.uint8)}, "b is torch.uint8"),
        (
            lambda: {"a": empty(1, 83, 576, dtype=E4M3)},
            r"a has shape \[1, 83, 576\]; it must be \[M, K\]",
        ),
        (lambda: {"b": empty(576, 2112, dtype=E4M3)}, r"b has shape \[576, 2112\]"),
        (lambda: {"b": empty(2110, 576, dtype=E4M3)}, "N = 2110; it must be a multiple of 8"),
        (lambda: {"a": empty(83, 568, dtype=E4M3), "b": empty(2112, 568, dtype=E4M3)}, "K = 568"),
        (lambda: {"a_scale": empty(83, 4)}, r"a_scale has shape \[83, 4\]; .* = \[83, 5\]"),
        (lambda: {"b_scale": empty(16, 5)}, r"b_scale has shape \[16, 5\]; .* = \[17, 5\]"),
        (lambda: {"a_scale": empty(83, 5, dtype=torch.half)}, "a_scale is torch.float16"),
        (lambda: {"a_scale": empty(83, 5, device="cpu")}, "a_scale is on cpu"),
        (
            lambda: {"b": empty(2112, 576, dtype=E4M3, device="cuda:1")},
            "b is on cuda:1 and a is on cuda:0",
        ),
        (lambda: {"bias": empty(1, 2112)}, r"bias has shape \[1, 2112\]"),
        (lambda: {"bias": empty(2112, dtype=torch.int32)}, "bias is torch.int32"),
        (lambda: {"out_dtype": torch.float64}, "out_dtype is torch.float64"),
        (lambda: {"out": empty(2112, 83)}, r"out has shape \[2112, 83\]"),
        (lambda: {"out": empty(83, 2112), "out_dtype": torch.half}, "they must agree"),
        (lambda: {"accumulate": True}, "out must be given"),
        (lambda: {"accumulate": "yes", "out": empty(83, 2112)}, "accumulate is 'yes'"),
    ],
)
def test_gemm_names_the_argument_its_value_and_the_rule(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.blockwise_gemm(**operands() | changes())


@pytest.mark.usefixtures("_fake")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"x": [1.0]}, "x is of type list"),
        (lambda: {"x": empty(128)}, r"x has shape \[128\]"),
        (lambda: {"x": empty(4, 128, dtype=torch.float64)}, "x is torch.float64"),
        (lambda: {"block": (1, 64)}, r"block is \(1, 64\)"),
        (lambda: {"block": 128}, "block is 128"),
        (lambda: {"power_of_two": 2}, "power_of_two is 2"),
        (lambda: {"scale_layout": "tma"}, "scale_layout is 'tma'"),
        (lambda: {"out": empty(4, 128)}, "out is torch.float32"),
        (lambda: {"out": empty(4, 256, dtype=E4M3)}, r"out has shape \[4, 256\]"),
    ],
)
def test_quantize_names_the_argument_its_value_and_the_rule(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.quantize_fp8(**{"x": empty(4, 128)} | changes())


def test_cpu_tensors_are_refused():
    with pytest.raises(ValueError, match="a is on cpu; it must be on a CUDA device"):
        cutegen.blockwise_gemm(*exact(4, 64, 128, device="cpu"))
    with pytest.raises(ValueError, match="x is on cpu"):
        cutegen.quantize_fp8(torch.ones(4, 128))


def test_a_layer_traces_as_one_graph_for_any_token_count():
    weight = cutegen.quantize_fp8(empty(2112, 576, device="meta"), block=(128, 128))

    def layer(x):
        return cutegen.blockwise_gemm(*cutegen.quantize_fp8(x), *weight, out_dtype=torch.half)

    compiled, graphs = traced(layer)
    for m in (83, 7, 4096):
        out = compiled(empty(m, 576, device="meta"))
        assert (out.shape, out.dtype) == ((m, 2112), torch.half)
    (code,) = (graph.code for graph in graphs)
    assert "cutegen.quantize_fp8" in code
    assert "cutegen.blockwise_gemm" in code


def test_oversized_integers_are_refused_and_not_wrapped(monkeypatch):
    monkeypatch.setattr(driver, "primary_context", lambda index: 1)
    function = driver.Function("kernel", None, None, 0)
    arguments = [launch.Int32("m"), launch.Strided("bias", rank=1)]
    call = launch.Call(function, arguments, threads=32, shared_bytes=0, dependent=False)
    with pytest.raises(ValueError, match="m is 2147483648, which does not fit in 32 bits"):
        call.launch(0, 1, 1, 1, (), (), [2**31, 0, 1])
    with pytest.raises(ValueError, match=r"bias is \d+, which does not fit in 64 bits"):
        call.launch(0, 1, 1, 1, (), (), [1, 0, 2**63])


def test_generating_imports_no_torch_and_the_ops_start_no_cuda(python):
    script = """if True:
        import sys, cutegen, cutegen.cli
        assert "torch" not in sys.modules
        from cuda.bindings import driver
        driver.cuInit = None
        cutegen.blockwise_gemm
        import torch
        print(torch.cuda.is_initialized(), torch.ops.cutegen.blockwise_gemm)
    """
    done = python("-c", script)
    assert done.stdout == "False cutegen.blockwise_gemm\n", done.stderr
