"""These tests use vLLM's real classes: with cutegen's kernels on a GPU, and with `no_gpu` without.

Importing vLLM changes torch's settings for the whole process, so they run apart from the others.
"""

import no_gpu
import no_gpu_fused
import no_gpu_latent
import no_gpu_sparse
import pytest
import torch

if not torch.cuda.is_available():
    no_gpu.install_platform()
    no_gpu_latent.install_vllms_kernels()
    no_gpu_sparse.install_vllms_kernels()

import engine_checkpoints
from engine_cases import LATENT_CASES
from latent_model import LatentModel
from loaded_model import LoadedModel, one_rank
from vllm.model_executor.models import registry

import cutegen

# vLLM would import each model's class in a new process, which takes longer than all of its tests.
registry._run_in_subprocess = lambda inspect: inspect()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Give a function from `engine_checkpoints.write`'s arguments to a folder and its reference."""
    written = {}

    def write(*arguments):
        if arguments not in written:
            folder = tmp_path_factory.mktemp("checkpoint")
            written[arguments] = folder, engine_checkpoints.write(folder, *arguments)
        return written[arguments]

    return write


@pytest.fixture
def launched(monkeypatch):
    """Give the kernels that the ops have taken. Only the stand-ins for the GPU fill it."""
    names = set()
    if not torch.cuda.is_available():
        more = [*no_gpu_fused.OPS, *no_gpu_latent.OPS, *no_gpu_sparse.OPS]
        no_gpu.install_ops(monkeypatch, names, more)
    return names


@pytest.fixture
def load(monkeypatch, launched, tmp_path):
    """Give a function that loads a model as a worker does, with the plug-in on."""
    monkeypatch.setenv("CUTEGEN_VLLM", "all")
    preloaded = []
    monkeypatch.setattr(cutegen.generator, "preload", lambda names: preloaded.extend(names) or [])
    with one_rank(tmp_path):
        yield lambda folder, kind=LoadedModel, **x: kind(folder, monkeypatch, preloaded, **x)
    cutegen.configure(batch_invariant=False, constant_weights=False)


@pytest.fixture
def load_case(checkpoint, load):
    """Give a function from a latent case's name to its loaded model and its reference."""

    def loaded(name, **options):
        case = LATENT_CASES[name]
        folder, reference = checkpoint(case.model_type, case.format)
        cache = case.engine.get("kv_cache_dtype", "auto")
        engine = {"kv_cache_dtype": cache, "max_num_batched_tokens": 320}
        return load(folder, LatentModel, **engine | options), reference

    return loaded
