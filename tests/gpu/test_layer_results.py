"""The layers on the kernels."""

import layers
import pytest
import torch
import weights

import cutegen
from benchmarks import loading
from cutegen import nn

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]


@pytest.mark.parametrize("kind", layers.KINDS)
def test_a_layer_is_right_eager_and_compiled_and_a_graph_sees_a_reload(kind):
    (layer, inputs, expected), (other, others, later) = (layers.make(kind, seed) for seed in (0, 1))
    layer, inputs = layer.to("cuda", torch.bfloat16), [x.cuda() for x in inputs]
    layers.assert_close(kind, result := layer(*inputs), expected)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), result)
    assert layer(*(x[:0] for x in inputs)).shape == (0, *expected.shape[1:])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(*inputs)
    layer.load_state_dict(other.state_dict())
    for tensor, values in zip(inputs, others, strict=True):
        tensor.copy_(values)
    graph.replay()
    layers.assert_close(kind, result, later)


@pytest.mark.parametrize("path", layers.STORED, ids=lambda path: path.stem)
def test_a_stored_layer_gives_what_it_gave(path):
    kind, layer, inputs, expected = layers.stored(path, "cuda")
    layers.assert_close(kind, layer(*inputs), expected)


@pytest.mark.parametrize("format", ["int8g128", "fp8g128", "mxfp4", "nvfp4", "int4g32zint"])
def test_every_marlin_format(format, force_marlin):
    force_marlin()
    weight, x = weights.exact(format, 72, 384), torch.randn(2, 5, 384, device="cuda").bfloat16()
    layers.assert_close("marlin", nn.MarlinLinear(weight)(x), x.float() @ weight.dequantize().T)


@pytest.mark.parametrize(("format", "top"), [("fp8", 448), ("int8", 127)])
def test_a_static_scale_or_a_bound_on_dynamic_ones_clips_the_input(format, top):
    weight = cutegen.quantize_weight(torch.randn(72, 400, device="cuda"), format, group_size=None)
    x = torch.randn(33, 400, device="cuda").bfloat16()
    x[1] /= 8  # This token stays under the bound, and gets a scale of its own.
    expected = x.float().clamp(-1, 1) @ weight.dequantize().T
    for options in ({"input_scale": 1 / top}, {"amax_limit": 1}):
        layers.assert_close(format, nn.ScaledLinear(weight, **options)(x), expected)
    scales = cutegen.scaled_quantize(x, amax_limit=1)[1]
    torch.testing.assert_close(scales, x.float().abs().amax(1, keepdim=True).clamp(max=1) / 448)


@pytest.mark.parametrize("format", ["awq", "w8a8"])
def test_a_linear_shard_peaks_within_twice_what_it_keeps(format, tmp_path):
    loading.write(tmp_path, format, 1, loading.LINEAR)
    on_gpu, on_cpu = (nn.Checkpoint(tmp_path, device=x) for x in ("cuda", "cpu"))
    for split in ("outputs", "inputs"):
        torch.cuda.reset_peak_memory_stats()
        before, own = torch.cuda.memory_allocated(), {"split": split, "rank": 3, "world_size": 8}
        state = on_gpu.linear("linear", **own).state_dict()
        peak = torch.cuda.max_memory_allocated() - before
        assert peak <= 2 * sum(x.nbytes for x in state.values())
        expected = on_cpu.linear("linear", **own).state_dict()
        torch.testing.assert_close(state, expected, check_device=False)
