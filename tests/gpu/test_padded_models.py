"""transformers' padded batches, with enough keys for the split-KV decode kernel."""

import warnings

import models
import pytest
import torch
import transformers

import cutegen

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]

LENGTH, STEPS = 1100, 4


def make(window=None, **changes):
    cutegen.nn.register_attention()
    return models.make("mistral", "cuda", "cutegen", sliding_window=window, **changes)


def check_generate(model, inputs, **options):
    """Each step's logits are those that eager attention gives in fp32 for the same tokens."""
    reference = models.rounded(model, [], None)
    done = model.generate(
        **inputs, max_new_tokens=STEPS, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **{"disable_compile": True} | options,
    )  # fmt: skip
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, STEPS), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected = reference(done.sequences, **whole).logits[:, LENGTH - 1 : -1]
    errors = (torch.stack(done.logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.03  # rounding the rest of the model to bf16 gives 0.01


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("padding", [None, "left", "holes"])
def test_generation(padding, window, cache):
    inputs = models.batch("cuda", padding and "left", LENGTH)
    if padding == "holes":
        inputs["attention_mask"][0, 850:1000] = 0
    check_generate(make(window), inputs, cache_implementation=cache)


@pytest.mark.timeout(300, method="thread")
def test_compiled_generation_from_a_static_cache():
    inputs = models.batch("cuda", "left", LENGTH)
    check_generate(make(), inputs, cache_implementation="static", disable_compile=False)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("static", [False, True])
def test_no_layer_synchronizes_with_the_host(side, static):
    def synchronizations(layers):
        model, inputs = make(num_hidden_layers=layers), models.batch("cuda", side, LENGTH)
        cache = transformers.StaticCache(model.config, LENGTH + 9) if static else None
        if static:  # its first use would copy each layer's length to the GPU
            cache.early_initialization(3, 2, 128, torch.bfloat16, model.device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(**inputs, past_key_values=cache)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA" in str(warning.message) for warning in caught)

    assert 0 < synchronizations(1) == synchronizations(4)
