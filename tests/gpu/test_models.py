"""transformers' models on the kernels, against their eager logits."""

import models
import pytest

import cutegen

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
NAMES = ["llama", "qwen3_moe", "gpt_oss"]
SLACK = {"fp8-block": 10}  # rounding the activations to FP8 in plain torch gives 7


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", NAMES)
def test_attention(name, side):
    models.check_attention(name, "cuda", side)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", models.SPARSE_ATTENTION)
def test_sparse_attention(name, cache):
    models.check_sparse_attention(name, "cuda", cache_implementation=cache)


@pytest.mark.parametrize("side", [None, "left"])
def test_a_moved_mask_keeps_its_window(side):
    models.check_moved_mask("cuda", side)


@pytest.mark.parametrize(("name", "format"), [*models.FORMATS.items(), ("qwen3_moe", "int4")])
def test_replaced_layers(name, format):
    models.check_replaced(name, "cuda", format, SLACK.get(format, 2))


@pytest.mark.parametrize(("name", "format"), models.FORMATS.items())
def test_a_quantized_checkpoint(name, format, tmp_path):
    models.check_checkpoint(name, "cuda", tmp_path, SLACK.get(format, 2))


@pytest.mark.timeout(300, method="thread")
def test_generate_compiles_its_steps_into_cuda_graphs():
    cutegen.nn.register_attention()
    original, model = (models.make("mixtral", "cuda", "cutegen") for _ in range(2))
    reference = models.rounded(original, cutegen.nn.replace_layers(model), "int4")
    models.check_generate(model, reference, cache_implementation="static", disable_compile=False)
