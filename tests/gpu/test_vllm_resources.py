"""What the plug-in costs an engine: memory for weights, and compilation after the start."""

import random

import pytest
from engine_processes import GRAPHS_ONLY, MARKS, SHARED_GPU, Engines, assert_served, long_timeout
from writers import write_json

from benchmarks import vllm_engine

pytestmark = MARKS
# Real layers and a small vocabulary, so that nearly all the memory is in quantized weights.
LAYERS, VOCABULARY, REQUESTS, LONGEST = 6, 1024, 2000, 3000
ENGINE = {
    **SHARED_GPU,
    **GRAPHS_ONLY,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 128,
}


def random_waves():
    """Return waves whose sizes and prompt lengths are log-uniform, so that steps vary widely."""
    rng, waves, left = random.Random(0), [], REQUESTS
    while left:
        size = min(round(200 ** rng.random()), left)
        left -= size
        waves.append(
            [
                {
                    "prompt": rng.choices(range(VOCABULARY), k=round(LONGEST ** rng.random())),
                    "max_tokens": rng.randint(1, 8),
                    "temperature": 0,
                    "ignore_eos": True,
                    "detokenize": False,
                }
                for _ in range(size)
            ]
        )
    return waves


@long_timeout
@pytest.mark.parametrize("format", vllm_engine.QUANTIZATION)
def test_weights_take_no_more_memory_and_requests_compile_nothing(format, tmp_path):
    engines, model = Engines(f"resources-{format}", tmp_path), tmp_path / "model"
    model.mkdir()
    config = vllm_engine.model_config(format, LAYERS) | {"vocab_size": VOCABULARY}
    write_json(model / "config.json", config)
    stock, ours = engines.compare(
        model, {"engine": ENGINE, "waves": random_waves()}, {"engine": ENGINE, "waves": []}
    )
    engines.record(
        weight_bytes={"stock": stock["weight_bytes"], "cutegen": ours["weight_bytes"]},
        kernels_at_start=len(ours["kernels_at_start"]),
        kernels_later=ours["kernels_later"],
        seconds={"stock": stock["seconds"], "cutegen": ours["seconds"]},
    )
    assert_served(ours, attention=LAYERS, linear=2 * LAYERS, moe=LAYERS)
    assert len(ours["outputs"]) == REQUESTS
    assert ours["kernels_at_start"], "the watch on the kernel cache saw nothing"
    assert ours["kernels_later"] == []
    assert ours["weight_bytes"] <= 1.02 * stock["weight_bytes"]
