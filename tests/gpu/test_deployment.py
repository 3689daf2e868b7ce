"""Bundles for a model, tuning and the examples, as a user runs them."""

import json
import re
import shlex

import models
import pytest
import torch
from checkout import ROOT

import cutegen
from benchmarks.serving import TorchLayer
from examples import serve

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]

GENERATE = """
import sys, torch, cutegen
cutegen.load(sys.argv[2])
model = cutegen.nn.from_pretrained(sys.argv[1])
for batch, length in ((1, 1), (3, 70), (5, 900)):
    mask = torch.arange(length, device="cuda") >= torch.arange(batch, device="cuda")[:, None]
    model.generate(mask + 1, attention_mask=mask.long(), max_new_tokens=2, do_sample=False)
print("ran", flush=True)
cutegen.quantize_fp8(torch.ones(8, 8, device="cuda"))
"""


def succeeding(python, *arguments, **env):
    done = python(*arguments, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_model_runs_from_its_bundle_and_the_error_adds_what_is_missing(
    python, target, tmp_path, name
):
    model, bundle = tmp_path / "model", tmp_path / "my bundle"
    models.save_quantized(models.make(name), model, models.FORMATS[name])
    build = "-m", "cutegen", "build", "--arch", target.name
    succeeding(python, *build, "--model", model, "--out", bundle, CUDA_VISIBLE_DEVICES="")
    serving = {"CUTEGEN_NO_JIT": 1, "CUTEGEN_CACHE_DIR": tmp_path / "empty"}
    done = python("-c", GENERATE, model, bundle, **serving)
    assert done.stdout == "ran\n", done.stderr
    (command,) = re.findall("`(cutegen build --add .*)`", done.stderr.splitlines()[-1])
    succeeding(python, "-m", *shlex.split(command))
    succeeding(python, "-c", GENERATE, model, bundle, **serving)
    assert not (tmp_path / "empty").exists()


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_tune_stores_configs_that_the_ops_take(python, target, tmp_path, name):
    models.save_quantized(models.make(name), tmp_path, models.FORMATS[name])
    env = {"CUTEGEN_TUNING_FILE": (file := tmp_path / "tuning.json")}
    options = "--model", tmp_path, "--gemm", "24x512x4096", "--tokens", "5", "--candidates", "3"
    assert "tuned configs in" in succeeding(python, "-m", "cutegen", "tune", *options, **env)
    entries = json.loads(file.read_text())["cards"][torch.cuda.get_device_name()][target.name]
    assert all(0 < entry["us"] <= entry["untuned_us"] for entry in entries.values())
    script = (
        "import torch, cutegen, warnings; warnings.simplefilter('error', cutegen.TuningWarning)\n"
        f"cutegen.nn.from_pretrained({str(tmp_path)!r})(torch.ones(1, 5).long().cuda())"
    )
    done = python("-c", script, CUTEGEN_PRINT_CONFIGS=1, **env)
    assert done.returncode == 0, done.stderr
    taken = dict(re.findall(r"^cutegen: (.*): (\w*gemm_\w+)", done.stderr, re.M))
    assert len(taken) >= 2
    assert taken == {problem: entries[problem]["choice"].split()[0] for problem in taken}


class Rounded(TorchLayer):
    """The weights that the example's layer has."""

    def linear(self, weight):
        return super().linear(self.rounded(weight))

    def experts(self, *weights):
        return super().experts(*map(self.rounded, weights))

    def rounded(self, weight):
        return cutegen.quantize_weight(weight, "int4").dequantize().bfloat16()


@torch.no_grad()
@pytest.mark.parametrize("layer", [serve.Layer, Rounded])
def test_the_serving_loop_gives_the_tokens_of_one_plain_pass(layer):
    sizes = serve.Sizes(2, 512, 8, 2, 128, 8, 2, 256, vocabulary=300, batch=3, longest=160)
    torch.manual_seed(0)
    lengths = (100, 12), (1, 30), (33, 2), (64, 9), (120, 20)
    requests = [serve.Request(torch.randint(300, (n,)).tolist(), wanted) for n, wanted in lengths]
    (server := serve.Server(serve.Model(sizes, layer), chunk=48)).serve(requests)
    assert sorted(server.free_pages) == list(range(30))
    plain, shortfalls = serve.Model(sizes, Rounded), []
    for request in requests:
        assert len(request.answer) == request.wanted
        for count, token in list(enumerate(request.answer))[::3]:
            tokens = torch.tensor([request.prompt + request.answer[:count]], device="cuda")
            positions = torch.arange(tokens.shape[1], device="cuda")[None]
            logits = plain(tokens, positions, slice(1), server.table)[0]
            shortfalls.append(logits.max() - logits[token])
    assert (torch.stack(shortfalls) < 0.05).float().mean() > 0.9  # rounding may change the routing


def test_the_serving_example_runs_from_its_models_bundle(python, target, tmp_path):
    model = "--model", ROOT / "examples/configs/qwen3-30b-a3b-int4.json", "--arch", target.name
    succeeding(python, "-m", "cutegen", "build", *model, "--out", tmp_path)
    options = "--layers", 1, "--requests", 2, "--bundle", tmp_path
    env = {"CUTEGEN_NO_JIT": 1, "CUTEGEN_CACHE_DIR": tmp_path / "empty"}
    printed = succeeding(python, ROOT / "examples/serve.py", *options, **env)
    assert re.search(r"decoded [1-9]\d* tokens per second", printed)


def test_the_parallel_example(python):
    errors = re.findall(
        r": (\S+) from the whole", succeeding(python, ROOT / "examples/parallel.py")
    )
    assert len(errors) == 3
    assert all(float(error) < 0.01 for error in errors)
