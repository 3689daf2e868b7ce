"""What two models' bundles cost: `python -m benchmarks.bundles build|start FOLDER`"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import cutegen
from benchmarks import command

CONFIGS = Path(__file__).parent.parent / "examples" / "configs"
# Each model's ranks, format, and experts as (count, hidden, intermediate) on one rank.
MODELS = {
    "qwen3-30b-a3b-int4": (1, "int4", (128, 2048, 768)),
    "deepseek-v3-fp8": (8, "fp8-block", (256, 7168, 256)),
}

_START = """
import sys, time, torch
state, inputs = torch.load(sys.argv[2], map_location="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
import cutegen
cutegen.load(sys.argv[1])
result = cutegen.nn.Experts.from_state_dict(state)(*inputs).cpu()
print(time.perf_counter() - start)
assert result.isfinite().all()
"""


def _python(*arguments: object, **env: object) -> str:
    environment = os.environ | {name: str(value) for name, value in env.items()}
    words = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(words, env=environment, text=True)


def build(name: str, folder: Path, scratch: Path) -> str:
    """From an empty cache."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    model = "--model", CONFIGS / f"{name}.json", "--tp", MODELS[name][0]
    report = _python("-m", "cutegen", "build", *model, "--out", folder, CUTEGEN_CACHE_DIR=scratch)
    minutes = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / 60
    return f"{len(report.splitlines()) - 3} kernels in {minutes:.1f} CPU-minutes"


def start(name: str, folder: Path, scratch: Path) -> str:
    """In a process that has started torch and has the weights on the GPU."""
    _, format, (count, hidden, intermediate) = MODELS[name]
    up, down = (
        cutegen.quantize_weight(torch.randn(count, n, k, device="cuda") / k**0.5, format)
        for n, k in ((intermediate, hidden), (hidden, intermediate))
    )
    tokens = torch.float8_e4m3fn if format == "fp8-block" else None
    layer = cutegen.nn.Experts(cutegen.pack_experts(up, up, down, activation_dtype=tokens))
    inputs = torch.randn(16, hidden).bfloat16(), *torch.randn(16, count).softmax(-1).topk(8)
    torch.save((layer.state_dict(), inputs), scratch / "layer")
    env = {"CUTEGEN_CACHE_DIR": scratch, "CUTEGEN_NO_JIT": 1}
    times = [float(_python("-c", _START, folder, scratch / "layer", **env)) for _ in range(3)]
    return f"{statistics.median(times):.2f} s from importing cutegen to an expert layer's result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "start"], help="only start needs a GPU")
    parser.add_argument("folder", type=Path, help="it has a subfolder for each bundle")
    options = parser.parse_args()
    if options.action == "start":
        command.need_gpu()
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            action = build if options.action == "build" else start
            print(f"{name}: {action(name, options.folder / name, Path(scratch))}", flush=True)


if __name__ == "__main__":
    command.run(main)
