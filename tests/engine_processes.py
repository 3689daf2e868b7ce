"""Start stock vLLM and vLLM with the plug-in, each in a process of its own.

Environment variables:
    ENGINE_TESTS_FOLDER: Keeps each process's log, each test's figures and stock's results. Stock
        runs again only if its job, the checkpoint or vLLM's version has changed.
    ENGINE_TESTS_STOCK: JSON that maps patterns of test names to more `LLM` arguments for stock,
        for an install that lacks a default kernel: {"*fp16": {"attention_backend": "TRITON_ATTN"}}
    ENGINE_TESTS_TIMEOUT: The seconds that a process may take; 400 by default.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from checkout import ROOT

TIMEOUT = int(os.environ.get("ENGINE_TESTS_TIMEOUT", 400))
MARKS = [
    pytest.mark.gpu,
    pytest.mark.own_target,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]
# Only a mark on the test function itself overrides the timeout that GPU tests get.
long_timeout = pytest.mark.timeout(TIMEOUT + 120, method="thread")

# Many engines share the GPU, so none sizes its cache from the free memory.
SHARED_GPU = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 256 << 20}
_SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 16],
    "prefill_cudagraph_capture_token_sizes": [64],
}
COMPILED = {"compilation_config": _SIZES}
GRAPHS_ONLY = {"compilation_config": _SIZES | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
EAGER = {"enforce_eager": True}


class Engines:
    """The processes of one test, whose files start with `name`."""

    def __init__(self, name, scratch):
        self.name, self.folder = name, Path(os.environ.get("ENGINE_TESTS_FOLDER") or scratch)
        self.folder.mkdir(parents=True, exist_ok=True)

    def log(self, side):
        return self.folder / f"{self.name}.{side}.log"

    def tail(self, side):
        lines = self.log(side).read_text(errors="replace").splitlines()
        # A server's own traceback follows the engine core's, which has the cause.
        causes = [line for line in lines[:-40] if " ERROR " in line][-10:]
        return "\n".join([f"{self.log(side)} ends:", *(x[:300] for x in causes + lines[-40:])])

    def record(self, **figures):
        print(self.name, json.dumps(figures))
        (self.folder / f"{self.name}.figures.json").write_text(json.dumps(figures) + "\n")

    @contextlib.contextmanager
    def process(self, side, *arguments, **variables):
        """Start Python, and on leaving end it with all its children."""
        path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        environment = {k: x for k, x in os.environ.items() if k != "CUTEGEN_VLLM"} | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        if side == "cutegen":
            environment["CUTEGEN_VLLM"] = "all"
        with self.log(side).open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def compare(self, model, job, stock_job=None):
        """Run a job of engine_run.py on both sides at once. Return stock's result and ours."""
        stock_job = self._with_overrides(stock_job or job)
        jobs = {"stock": stock_job, "cutegen": job}
        results = {
            "stock": self.folder / f"{self.name}.stock.{_digest(model, stock_job)}.pt",
            "cutegen": self.folder / f"{self.name}.cutegen.pt",
        }
        results["cutegen"].unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            running, deadline = {}, time.monotonic() + TIMEOUT
            for side, each in jobs.items():
                if not results[side].exists():
                    file = self.folder / f"{self.name}.{side}.job"
                    engine = each["engine"] | {"model": str(model)}
                    file.write_text(json.dumps(each | {"engine": engine}))
                    arguments = ROOT / "tests/engine_run.py", file, results[side]
                    running[side] = stack.enter_context(self.process(side, *arguments))
            failures = [self._failure(side, each, deadline) for side, each in running.items()]
        if any(failures):
            pytest.fail("\n\n".join(filter(None, failures)), pytrace=False)
        return torch.load(results["stock"]), torch.load(results["cutegen"])

    def _with_overrides(self, job):
        for pattern, arguments in json.loads(os.environ.get("ENGINE_TESTS_STOCK") or "{}").items():
            if fnmatchcase(self.name, pattern):
                job = job | {"engine": job["engine"] | arguments}
        return job

    def _failure(self, side, process, deadline):
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return f"{side} took more than {TIMEOUT} s. {self.tail(side)}"
        return f"{side} ended with status {status}. {self.tail(side)}" if status else None


def _digest(model, job):
    digest = hashlib.sha256(json.dumps([importlib.metadata.version("vllm"), job]).encode())
    for file in [model / "config.json", *sorted(model.glob("*.safetensors"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def assert_served(result, **counts):
    """Check how many layers of each part the plug-in says that it serves."""
    served = [row["part"] for row in result["report"] if row["served"]]
    left = [row for row in result["report"] if not row["served"]]
    assert {part: served.count(part) for part in counts} == counts, f"left to vLLM: {left}"
