"""The wall time of a vLLM step on dummy weights, with and without the plug-in.

The models are Qwen3-30B-A3B in fp8 and int4, and 20 layers of one rank of DeepSeek-V3 and V3.2.
Llama-3.1-8B, in fp8 and int4, shows whether the gain carries over to another model.

Each engine has its own process. All import vLLM at once, and as many as fit on the GPU start
together. They are then timed one at a time, while the others wait.
"""

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import cutegen
from benchmarks import command, vllm_engine
from benchmarks.vllm_report import SIDES, Results, summary

_GIB = 1 << 30
_OTHER_GIB = 5.5  # the embeddings, the activations, the graphs and the CUDA context


class EngineError(Exception):
    """An engine's process ended early or stopped answering."""


class Engine:
    """A process that runs `vllm_engine.run`."""

    def __init__(self, model: str, side: str, options: argparse.Namespace) -> None:
        self.name, self.timeout_s = f"{model}/{side}", options.timeout
        self.log = options.logs / f"{model}-{side}.log"
        sizes = vllm_engine.MODELS[model]
        layers = min(options.layers, sizes.layers)
        layer_bytes = sizes.layer_gib * _GIB + sizes.cache_bytes
        self.bytes = layers * layer_bytes + _OTHER_GIB * _GIB
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=vllm_engine.run, args=(model, side, layers, self.log, theirs)
        )
        self.process.start()
        theirs.close()

    def proceed(self) -> None:
        self.pipe.send(None)

    def wait(self) -> Any:
        """Wait for the end of the current stage, and return its result."""
        try:
            if self.pipe.poll(self.timeout_s):
                return self.pipe.recv()
            problem = f"took more than {self.timeout_s} s"
        except (EOFError, ConnectionError):
            problem = "failed"
            self.process.join(5)  # its traceback may not be in the log yet
        self.stop()
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-30:])
        raise EngineError(f"{self.name} {problem}. {self.log} ends:\n{tail}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def waves(sizes: list[float], capacity: float) -> list[list[int]]:
    """Divide the engines' indices, in order, into groups that fit. No group is empty."""
    groups: list[list[int]] = []
    for index, size in enumerate(sizes):
        if groups and sum(sizes[other] for other in groups[-1]) + size <= capacity:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _survivors(engines: list[Engine]) -> list[Engine]:
    """Wait for each engine's stage. One that fails is reported, and the others go on."""
    alive = []
    for engine in engines:
        try:
            engine.wait()
            alive.append(engine)
        except EngineError as error:
            print(error, file=sys.stderr, flush=True)
    return alive


def measure(engines: list[Engine], capacity: float) -> Iterator[tuple[str, Results]]:
    engines = _survivors(engines)
    for indices in waves([engine.bytes for engine in engines], capacity):
        wave = [engines[index] for index in indices]
        for engine in wave:
            engine.proceed()
        for engine in _survivors(wave):
            engine.proceed()
            try:
                yield engine.name, engine.wait()
            except EngineError as error:
                print(error, file=sys.stderr, flush=True)
            engine.stop()


def kernel_lines(name: str, run: Results, top: int) -> Iterator[str]:
    yield f"{name} started in {run['start_s']} s"
    for workload, step in run["workloads"].items():
        yield f"  {workload}: {step['ms']} ms, of which the GPU was busy for {step['gpu_ms']}"
        for kernel, ms in list(step["kernels"].items())[:top]:
            yield f"    {ms:8.3f}  {kernel}"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = list(vllm_engine.MODELS)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--layers", type=int, default=vllm_engine.LAYERS, help="the most layers")
    parser.add_argument("--json", type=Path, default=Path("build/vllm/steps.json"))
    parser.add_argument("--merge", type=Path, help="earlier results, for the engines not run now")
    parser.add_argument("--one-at-a-time", action="store_true", help="never share the GPU's memory")
    parser.add_argument("--top", type=int, default=6, help="kernels to print for each step")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for a stage of an engine")
    options = parser.parse_args()
    if not 1 <= options.layers <= vllm_engine.LAYERS:
        parser.error(f"--layers is {options.layers}; it must be from 1 to {vllm_engine.LAYERS}")
    options.logs = options.json.parent
    return options


def _earlier_runs(file: Path, setup: Results) -> Results:
    try:
        earlier = command.read_json(file)
    except (OSError, ValueError) as error:
        sys.exit(f"--merge: {error}")
    if not isinstance(earlier, dict) or "runs" not in earlier:
        sys.exit(f"--merge: {file} does not hold this benchmark's results")
    for key in ("gpu", "layers", "vllm", "torch"):
        if earlier.get(key) != setup[key]:
            sys.exit(f"--merge: {file} has {key} {earlier.get(key)}, and this run {setup[key]}")
    return dict(earlier["runs"])


def main() -> None:
    options = _options()
    command.need_gpu()
    if not importlib.util.find_spec("vllm"):
        sys.exit("this benchmark needs vLLM: pip install '.[vllm]'")
    card = torch.cuda.get_device_properties(0)
    setup = {
        "gpu": card.name,
        "layers": options.layers,
        "vllm": importlib.metadata.version("vllm"),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cutegen": cutegen.__version__,
    }
    runs = _earlier_runs(options.merge, setup) if options.merge else {}
    options.logs.mkdir(parents=True, exist_ok=True)
    pairs = dict.fromkeys((model, side) for model in options.models for side in options.sides)
    engines = [Engine(model, side, options) for model, side in pairs]
    for engine in engines:
        runs.pop(engine.name, None)
    try:
        for name, run in measure(engines, 0 if options.one_at_a_time else card.total_memory):
            runs[name] = run
            print(*kernel_lines(name, run, options.top), sep="\n", flush=True)
            command.write_json(options.json, setup | {"runs": runs})
    finally:
        for engine in engines:
            engine.stop()
    print(f"{card.name}, vLLM {setup['vllm']}, {options.layers} layers", *summary(runs), sep="\n")
    if failed := [engine.name for engine in engines if engine.name not in runs]:
        sys.exit(f"no results for {', '.join(failed)}")


if __name__ == "__main__":
    command.run(main)
