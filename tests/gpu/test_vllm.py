"""Random checkpoints in vLLM, with and without the plug-in, against transformers in fp32.

engine_processes.py describes the environment variables that these tests read.
"""

import engine_cases
import engine_checkpoints
import pytest
import torch
from engine_processes import MARKS, Engines, assert_served, long_timeout

pytestmark = MARKS
SLACK = 1.5


@pytest.fixture(autouse=True)
def one_thread():
    """The reference runs on the CPU, whose cores the other tests' engines need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def errors(reference, outputs):
    """Score an engine's own tokens under the reference, and summarize the positions' errors.

    A position's error is the RMS difference of the log-probabilities over the vocabulary, divided
    by their standard deviation. The median ignores the few positions at which rounding changes an
    expert choice. The mean counts a fault that spoils only some positions.
    """
    found = {"prompt": [], "decode": []}
    for output in outputs:
        tokens = torch.tensor([output["prompt"] + output["generated"][:-1]])
        rows = reference(tokens, use_cache=False).logits[0].log_softmax(-1)
        boundary = len(output["prompt"]) - 1
        for phase, expected in (("prompt", rows[:boundary]), ("decode", rows[boundary:])):
            if len(actual := output[f"{phase}_logprobs"]):
                assert actual.shape == expected.shape
                found[phase].append((actual - expected).square().mean(-1).sqrt() / expected.std(-1))
    return {
        f"{phase} {statistic.__name__}": statistic(torch.cat(parts)).item()
        for phase, parts in found.items()
        for statistic in (torch.median, torch.mean)
    }


def compare(name, case, waves, folder):
    engines, model = Engines(name, folder), folder / "model"
    reference = engine_checkpoints.write(
        model, case.model_type, case.format, case.dtype, case.fp8_cache
    )
    stock, ours = engines.compare(model, case.job(waves))
    stock_errors, our_errors = (errors(reference, x["outputs"]) for x in (stock, ours))
    ratios = {key: our_errors[key] / error for key, error in stock_errors.items()}
    engines.record(
        ratios=ratios,
        stock=stock_errors,
        cutegen=our_errors,
        seconds={"stock": stock["seconds"], "cutegen": ours["seconds"]},
    )
    assert all(error < case.stock_limit for error in stock_errors.values()), stock_errors
    assert_served(ours, **case.served)
    assert all(ratio <= SLACK for ratio in ratios.values()), ratios
    return ours


@long_timeout
@pytest.mark.parametrize("name", engine_cases.CASES)
def test_logprobs_are_as_accurate_as_stock(name, tmp_path):
    compare(name, engine_cases.CASES[name], engine_cases.mixed_waves(), tmp_path)


@long_timeout
@pytest.mark.parametrize("name", engine_cases.LATENT_CASES)
def test_latent_models_are_as_accurate_as_stock(name, tmp_path):
    ours = compare(name, engine_cases.LATENT_CASES[name], engine_cases.mixed_waves(), tmp_path)
    assert ours["kernels_later"] == []


@long_timeout
def test_prefix_caching_preemption_and_ngram_drafts(tmp_path):
    ours = compare("crowded", engine_cases.CROWDED, engine_cases.crowded_waves(), tmp_path)
    metrics = ours["metrics"]
    assert metrics["vllm:prefix_cache_hits"] > 0
    assert metrics["vllm:num_preemptions"] > 0
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < metrics["vllm:spec_decode_num_draft_tokens"]


@long_timeout
def test_a_models_bundle_serves_with_no_compiler(target, tmp_path, python, monkeypatch):
    case, bundle = engine_cases.Case("qwen3_moe", "gptq"), tmp_path / "bundle"
    engine_checkpoints.write(tmp_path / "config", case.model_type, case.format)
    build = "-m", "cutegen", "build", "--arch", target.name, "--out", bundle
    done = python(*build, "--model", tmp_path / "config")
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("CUTEGEN_VLLM_BUNDLE", str(bundle))
    monkeypatch.setenv("CUTEGEN_NO_JIT", "1")
    monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(tmp_path / "empty"))
    compare("bundle", case, engine_cases.mixed_waves(), tmp_path)
    assert not (tmp_path / "empty").exists()


@long_timeout
def test_a_second_start_takes_its_graphs_from_vllms_compile_cache(tmp_path, monkeypatch):
    """Stock fills the same cache during the first start, with graphs that would not fit."""
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "0")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    name, case = "restart", engine_cases.CASES["qwen3_moe-gptq"]
    for is_cached in (False, True):
        compare(name, case, engine_cases.mixed_waves(), tmp_path)
        log = Engines(name, tmp_path).log("cutegen").read_text(errors="replace")
        assert ("Directly load" in log) == is_cached
