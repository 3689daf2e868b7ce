"""Whole models from vLLM's loaders, in every format, against transformers in fp32."""

import pytest
import torch
from engine_cases import CASES
from engine_checkpoints import VOCABULARY
from loaded_model import DEVICE
from vllm.v1.kv_cache_layout import KVCacheLayout

import cutegen
from cutegen.ops import _checks

# Chunked prefill, mixed batches, decoding, and the verification of drafts.
SCHEDULE = [[100, 30, 1], [1, 90, 5], [1, 1, 1], [4, 4, 4]]
TRACED = {
    "fp8": ["quantize_fp8", "blockwise_gemm"],
    "gptq": ["marlin_gemm"],
    "ct_int8": ["scaled_quantize", "scaled_gemm"],
}


def error(loaded, reference, **cache):
    """Return the mean error of the log-probabilities that nine tokens in ten stay under."""
    torch.manual_seed(0)
    prompts = [torch.randint(VOCABULARY, (sum(x),)) for x in zip(*SCHEDULE, strict=True)]
    loaded.allocate_caches(len(prompts), **cache)
    ours = torch.cat(loaded.logits(prompts, SCHEDULE)).log_softmax(-1)
    exact = torch.cat([reference(x[None]).logits[0] for x in prompts]).log_softmax(-1)
    assert ours.isfinite().all()
    return (ours - exact).abs().mean(-1).quantile(0.9).item()


@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_its_reference_on_the_listed_kernels(name, checkpoint, load, launched):
    case = CASES[name]
    folder, reference = checkpoint(case.model_type, case.format, case.dtype, case.fp8_cache)
    loaded = load(folder, kv_cache_dtype="fp8" if case.fp8_cache else "auto")
    assert {part: len(loaded.served(part)) for part in case.served} == case.served, [
        x for x in loaded.report if not x.served and "not quantized" not in x.detail
    ]
    assert error(loaded, reference) < case.stock_limit
    assert launched <= loaded.preloaded


@pytest.mark.parametrize(
    ("layout", "page_size"),
    list(zip(KVCacheLayout, (16, 48, 128, 528, 32, 80), strict=True)),
    ids=str,
)
def test_every_cache_layout_and_any_multiple_of_16_as_page_size(
    layout, page_size, checkpoint, load, launched
):
    folder, reference = checkpoint("gemma2", None)
    loaded = load(folder)
    assert error(loaded, reference, layout=layout, page_size=page_size) < 0.05
    assert launched <= loaded.preloaded


@pytest.mark.parametrize("format", ["fp8", "gptq", "ct_w4a16_asym", "modelopt_nvfp4"])
def test_the_layers_keep_no_second_copy_of_a_weight(format, checkpoint, load):
    loaded = load(checkpoint("qwen3_moe", format)[0])
    for name in loaded.served("linear") + loaded.served("moe"):
        layer = loaded.model.get_submodule(name)
        held = {x.data_ptr() for x in layer.parameters() if x.numel()}
        if format == "fp8" and "experts" not in name:
            assert held == {
                layer.quant_method.codes.data_ptr(),
                layer.quant_method.scales.data_ptr(),
            }
        else:
            assert not held


@pytest.mark.parametrize("format", TRACED)
def test_a_linear_layer_traces_once_for_all_token_counts(format, checkpoint, load, monkeypatch):
    """vLLM compiles one graph and drops its guards, so nothing may depend on the count."""
    layer = load(checkpoint("llama", format)[0]).model.model.layers[0].self_attn.qkv_proj
    monkeypatch.setattr(_checks, "one_gpu", lambda arguments, tracing=False: None)
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: [torch.zeros(1)]

    x = torch.zeros(100, 512, dtype=torch.bfloat16, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0)
    with torch.inference_mode():
        torch.compile(layer, fullgraph=True, backend=keep)(x)
    (graph,) = graphs
    ops = [str(node.target) for node in graph.graph.nodes if "cutegen" in str(node.target)]
    assert [op.split(".")[1] for op in ops] == TRACED[format]


def test_reloading_the_weights_is_refused(checkpoint, load):
    loaded = load(checkpoint("qwen3_moe", "gptq")[0])
    for name in (loaded.served("linear")[0], loaded.served("moe")[0]):
        layer = loaded.model.get_submodule(name)
        with pytest.raises(cutegen.UnsupportedError, match="cannot be reloaded"):
            layer.quant_method.process_weights_after_loading(layer)
