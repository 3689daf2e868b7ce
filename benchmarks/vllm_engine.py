"""One vLLM engine of `benchmarks.vllm_steps`: its model, its settings and its timed workloads."""

import dataclasses
import importlib
import json
import math
import os
import random
import tempfile
import time
import uuid
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

LAYERS = 48
STEP_TOKENS = 8192
_PROFILED_STEPS = 2
_TIMELINE_LAUNCHES = 40
_QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "hidden_act": "silu",
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# What one of eight tensor-parallel ranks holds.
_DEEPSEEK_V3_RANK = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 129280 // 8,
    "tie_word_embeddings": False,
    "hidden_size": 7168,
    "rms_norm_eps": 1e-6,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 128 // 8),
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), 128),
    "qk_rope_head_dim": 64,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "hidden_act": "silu",
    "intermediate_size": 18432 // 8,
    "moe_intermediate_size": 2048 // 8,
    **dict.fromkeys(("first_k_dense_replace", "moe_layer_freq", "n_shared_experts"), 1),
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK_V32_RANK = _DEEPSEEK_V3_RANK | {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_LLAMA_31_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
    "max_position_embeddings": 40960,
    "hidden_act": "silu",
    "intermediate_size": 14336,
}
# The routers stay in bf16, as in the published checkpoints.
QUANTIZATION = {
    "fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
        "modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)],
    },
    "int4": {
        "quant_method": "gptq",
        "bits": 4,
        "sym": True,
        "group_size": 128,
        "desc_act": False,
        "dynamic": {"-:.*mlp.gate$": {}},
    },
}


@dataclasses.dataclass(frozen=True)
class Model:
    title: str
    sizes: dict[str, Any]
    format: str
    layers: int
    layer_gib: float  # the weights of one layer
    cache_bytes: int = 400_000_000  # of one layer
    held_out: bool = False  # no cost model was fitted to it, and it is averaged apart


MODELS = {
    "fp8": Model("Qwen3-30B FP8", _QWEN3_30B_A3B, "fp8", LAYERS, 0.585),
    "int4": Model("Qwen3-30B int4", _QWEN3_30B_A3B, "int4", LAYERS, 0.305),
    "deepseek-v3": Model("DeepSeek-V3 shard", _DEEPSEEK_V3_RANK, "fp8", 20, 1.36),
    "deepseek-v32": Model("DeepSeek-V3.2 shard", _DEEPSEEK_V32_RANK, "fp8", 20, 1.38),
    "llama-fp8": Model(
        "Llama-3.1-8B FP8", _LLAMA_31_8B, "fp8", 32, 0.205, 650_000_000, held_out=True
    ),
    "llama-int4": Model(
        "Llama-3.1-8B int4", _LLAMA_31_8B, "int4", 32, 0.106, 650_000_000, held_out=True
    ),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    new_tokens: int
    untimed_steps: int
    timed_steps: int


def _decode(batch: int, context: int) -> Workload:
    """Return a workload whose prefills end before the timing, and whose requests outlast it."""
    untimed, timed = batch * context // STEP_TOKENS + 4, 48
    return Workload(batch, context, untimed + timed + 8, untimed, timed)


WORKLOADS = {
    "decode-b1": _decode(batch=1, context=4096),
    "decode-b16": _decode(batch=16, context=4096),
    "decode-b128": _decode(batch=128, context=1024),
    "prefill-8k": Workload(
        requests=12, prompt_tokens=STEP_TOKENS, new_tokens=1, untimed_steps=3, timed_steps=4
    ),
}


def model_config(model: str, layers: int) -> dict[str, Any]:
    sizes = MODELS[model].sizes | {"num_hidden_layers": layers}
    return sizes | {"quantization_config": QUANTIZATION[MODELS[model].format]}


def _engine_arguments(folder: str, cache_bytes: int) -> dict[str, Any]:
    return {
        "model": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 16384,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": 128,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": cache_bytes,
        "gpu_memory_utilization": 0.1,  # with a fixed cache, only a check of the free memory
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": [1, 16, 128],
            "prefill_cudagraph_capture_token_sizes": [128],
        },
    }


def _balance_routing(model: torch.nn.Module) -> None:
    """Make routing depend on the token. On vLLM's dummy weights, all tokens share eight experts."""
    deviations = {"embed_tokens": 8.0, "gate": 0.02, "lm_head": 0.02}
    for name, parameter in model.named_parameters():
        *_, module, kind = name.split(".")
        if kind == "weight" and module.endswith("norm"):
            parameter.data.fill_(1)
        elif kind == "e_score_correction_bias":
            parameter.data.zero_()
        elif kind == "weight" and module in deviations:
            parameter.data.normal_(std=deviations[module])


def _step_ms(engine: Any, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        engine.step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / max(steps, 1)


def _profile(engine: Any) -> dict[str, Any]:
    """Return a step's launches and its kernels' times. Where two overlap, the earlier one pays."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        _step_ms(engine, _PROFILED_STEPS)
    spans = sorted(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or ()
        if event.device_type.name == "CUDA"
    )
    ms: dict[str, float] = defaultdict(float)
    covered_us = -math.inf
    for start_us, end_us, name in spans:
        if end_us > covered_us:
            own_us, covered_us = end_us - max(start_us, covered_us), end_us
            ms[name.removeprefix("void ")[:90]] += own_us / 1e3 / _PROFILED_STEPS
    middle = spans[len(spans) * 3 // 4 :][:_TIMELINE_LAUNCHES]  # of the last step
    return {
        "timeline_us": [
            [round(start - middle[0][0], 1), round(end - middle[0][0], 1), name[:90]]
            for start, end, name in middle
        ],
        "gpu_ms": round(sum(ms.values()), 3),
        "launches": len(spans) // _PROFILED_STEPS,
        "kernels": {name: round(ms[name], 4) for name in sorted(ms, key=lambda x: -ms[x])[:30]},
    }


def _submit(engine: Any, workload: Workload) -> None:
    from vllm import SamplingParams

    rng = random.Random(workload.requests)
    greedy = SamplingParams(
        temperature=0, max_tokens=workload.new_tokens, ignore_eos=True, detokenize=False
    )
    for _ in range(workload.requests):
        prompt = rng.choices(range(16000), k=workload.prompt_tokens)
        engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, greedy)


def _warm_up(engine: Any) -> None:
    """Make the baselines compile what they need for these batches, before any step is timed."""
    for each in WORKLOADS.values():
        requests = each.requests if each.new_tokens > 1 else 1
        _submit(engine, dataclasses.replace(each, requests=requests))
        while engine.has_unfinished_requests():
            engine.step()


def _measure(engine: Any, workload: Workload) -> dict[str, Any]:
    _submit(engine, workload)
    _step_ms(engine, workload.untimed_steps)
    result = {"ms": round(_step_ms(engine, workload.timed_steps), 3)} | _profile(engine)
    while engine.has_unfinished_requests():
        engine.step()
    return result


def _served_layers() -> dict[str, int]:
    """Return how many layers of each part run on cutegen."""
    parts = [row.part for row in importlib.import_module("cutegen.vllm").report() if row.served]
    if not parts:
        raise RuntimeError(
            "the plug-in serves no layer; is cutegen installed with its entry point?"
        )
    return {part: parts.count(part) for part in sorted(set(parts))}


def run(model: str, side: str, layers: int, log: Path, parent: Connection) -> None:
    """Import vLLM, start the engine, measure and exit, with the parent's leave between the stages.

    It replaces the process's output and environment, so it needs a process of its own.
    """
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the timer and the profiler are in here
    os.environ.pop("CUTEGEN_VLLM", None)
    if side == "cutegen":
        os.environ["CUTEGEN_VLLM"] = "all"
    from vllm import LLM, EngineArgs

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config(model, layers)))
        # These two take much of a start's CPU time, and none of the GPU's memory.
        EngineArgs(model=folder, skip_tokenizer_init=True).create_model_config()
        importlib.import_module("vllm.v1.worker.gpu_worker")
        parent.send(None)

        parent.recv()
        start = time.perf_counter()
        llm = LLM(**_engine_arguments(folder, MODELS[model].cache_bytes * layers))
        facts: dict[str, Any] = {"start_s": round(time.perf_counter() - start)}
        (facts["weight_bytes"],) = llm.collective_rpc(lambda x: x.model_runner.model_memory_usage)
        if side == "cutegen":
            facts["served"] = _served_layers()
        llm.apply_model(_balance_routing)
        _warm_up(llm.llm_engine)
        torch.cuda.synchronize()
        parent.send(None)

        parent.recv()
        workloads = {name: _measure(llm.llm_engine, each) for name, each in WORKLOADS.items()}
        parent.send(facts | {"workloads": workloads})
