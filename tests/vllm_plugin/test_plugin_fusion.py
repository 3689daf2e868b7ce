"""The part `fusion`: what it takes, what it leaves to vLLM, and how it traces."""

from collections import Counter

import pytest
import torch
from latent_model import LatentModel
from loaded_model import DEVICE
from test_plugin_choices import edited
from test_plugin_models import error

import cutegen
from cutegen import _settings
from cutegen.ops import _checks
from cutegen.vllm import _fusion


def fusions(loaded):
    """Return what each fused module of the last layer does."""
    rows = (x for x in loaded.report if x.part == "fusion" and x.served and ".1" in x.layer)
    return {x.layer.removeprefix("model.layers.1"): x.detail for x in rows}


def test_the_table_names_each_fusion(checkpoint, load, load_case):
    assert fusions(load(checkpoint("qwen3_moe", "fp8")[0])) == {
        "": "norms, quantizers, the router's top-k",
        ".self_attn": "Q and K norms, RoPE and the cache append",
        ".mlp.experts": "router with its GEMM",
    }
    assert fusions(load(checkpoint("llama", "gptq")[0])) == {
        "": "norms",
        ".self_attn": "RoPE and the cache append",
        ".mlp": "the MLP's activation",
    }
    deepseek = fusions(load_case("deepseek_v3-fp8")[0])
    assert deepseek[".mlp.experts"] == "router with its GEMM and the shared expert"
    sparse = fusions(load_case("deepseek_v32-fp8")[0])
    assert sparse[".self_attn"] == "the heads' GEMMs and the quantizer of the queries"


@pytest.mark.parametrize("parts", ["attention,linear,moe", "fusion", "attention,fusion"])
def test_each_fusion_needs_only_its_own_parts(parts, checkpoint, load, launched, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", parts)
    folder, reference = checkpoint("llama", None)
    loaded = load(folder)
    expected = {"fusion": {""}, "attention,fusion": {"", ".self_attn"}}.get(parts, set())
    assert set(fusions(loaded)) == expected
    assert _settings.current().constant_weights == ("fusion" in parts)
    if "attention" in parts:
        assert error(loaded, reference) < 0.05 and launched <= loaded.preloaded


def test_a_shared_expert_of_another_size_leaves_the_router_to_vllm(checkpoint, load):
    loaded = load(checkpoint("deepseek_v3_wide_shared", "fp8")[0], LatentModel)
    (reason,) = loaded.reasons("fusion")
    assert reason.startswith("the shared expert differs from the routed ones")
    assert len(loaded.served("moe")) == 1 and fusions(loaded)[""] == "norms, quantizers"


def test_norms_that_vllm_joins_to_the_all_reduce_stay(checkpoint, load):
    settings = {"custom_ops": ["none"], "pass_config": {"fuse_allreduce_rms": True}}
    loaded = load(checkpoint("llama", "gptq")[0], ranks=2, compilation_config=settings)
    assert set(fusions(loaded)) == {".self_attn", ".mlp"}


def test_a_linear_layer_of_a_fused_mlp_refuses_to_run_alone(checkpoint, load):
    down = load(checkpoint("llama", "gptq")[0]).model.model.layers[0].mlp.down_proj
    with pytest.raises(cutegen.UnsupportedError, match="down_proj is part of a fused layer"):
        down(torch.zeros(1, 768, dtype=torch.bfloat16, device=DEVICE))


def test_padding_tokens_go_to_no_expert(checkpoint, load, monkeypatch):
    from vllm.forward_context import get_forward_context

    loaded = load(checkpoint("qwen3_moe", "gptq")[0])
    x = torch.randn(4, 512, dtype=torch.bfloat16, device=DEVICE)
    with loaded.running():
        get_forward_context().is_padding = torch.arange(8, device=DEVICE) >= 3
        y = loaded.model.model.layers[0].mlp(x)
    assert y.any(1).tolist() == [True, True, True, False]


def test_piecewise_graphs_are_split_at_the_fused_attention(checkpoint, load):
    config = load(checkpoint("llama", None)[0]).config
    for before, added in ((["vllm::unified_attention_with_output"], 1), ([], 0)):
        config.compilation_config.splitting_ops = ops = list(before)
        for _ in range(2):
            _fusion.split_graphs_at_attention(config)
        assert ops == before + ["vllm::cutegen_attention"] * added


@pytest.mark.parametrize("format", [None, "fp8"])
def test_qwen2_keeps_its_biases(format, checkpoint, load):
    folder, reference = checkpoint("qwen2", format)
    loaded = load(folder)
    assert {"", ".self_attn"} <= set(fusions(loaded)) and error(loaded, reference) < 0.25
    assert reference.model.layers[0].self_attn.q_proj.bias.any()


def test_a_hook_on_a_layer_of_transformers_sees_the_sum(checkpoint, load):
    folder, reference = checkpoint("llama", "gptq")
    loaded, seen = load(folder), []
    loaded.model.model.layers[0].register_forward_hook(lambda *given: seen.append(given[-1]))
    assert error(loaded, reference) < 0.05
    assert {(x.shape[0], x.shape[2]) for x in seen} == {(1, 512)}


def test_rope_that_follows_the_sequence_length_stays_with_transformers(checkpoint, load, tmp_path):
    folder, reference = checkpoint("llama", "gptq")

    def dynamic(config):
        config["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
        config["max_position_embeddings"] = 400  # the engine takes longer sequences

    loaded = load(edited(folder, tmp_path, dynamic))
    assert loaded.reasons("fusion") == {"cutegen lacks RoPE of the type dynamic"}
    assert set(fusions(loaded)) == {"", ".mlp"} and error(loaded, reference) < 0.05


@pytest.mark.parametrize(
    ("model", "format", "expected"),
    [
        ("qwen3_moe", "gptq", {"rms_norm": 1, "marlin_gemm": 2, "cutegen_norm_moe": 1}),
        (
            "mistral",
            "ct_int8",
            {"rms_norm": 2, "scaled_gemm": 2, "scaled_quantize": 1, "fused_mlp_w8a8": 1},
        ),
        ("llama", "gptq", {"rms_norm": 2, "marlin_gemm": 2, "fused_mlp": 1}),
        (
            "deepseek_v3",
            "fp8",
            {"rms_norm": 2, "blockwise_gemm": 3, "quantize_fp8": 1, "cutegen_norm_moe": 1},
        ),
    ],
)
def test_a_layer_traces_into_nothing_but_fused_ops(
    model, format, expected, checkpoint, load, monkeypatch
):
    """Any other op would be Inductor's kernel, which breaks the chain of dependent launches."""
    kind = [LatentModel] if model == "deepseek_v3" else []
    loaded = load(checkpoint(model, format)[0], *kind)
    monkeypatch.setattr(_checks, "one_gpu", lambda arguments, tracing=False: None)
    x = torch.zeros(100, 512, dtype=torch.bfloat16, device=DEVICE)
    inputs, graphs = (torch.arange(100, device=DEVICE), x, x.clone()), []
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)

    def keep(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: [x, x]

    def as_in_transformers(positions, *pair):
        return layers[0](pair, position_ids=positions[None])

    torch.compiler.reset()
    layers = loaded.model.model.layers
    with loaded.running():
        layer = as_in_transformers if model == "llama" else layers[1]
        torch.compile(layer, fullgraph=True, backend=keep)(*inputs)
    (graph,) = graphs
    targets = [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]
    ops = Counter(x.split(".")[1] for x in targets if x.startswith(("cutegen.", "vllm.")))
    assert ops == expected | {"cutegen_attention": 1}
    views = "getitem", "new_empty", "size", "view", "reshape", "getattr", "_get_data_attr"
    others = [x for x in targets if not x.startswith(("cutegen.", "vllm."))]
    assert [x for x in others if not any(word in x for word in views)] == []
