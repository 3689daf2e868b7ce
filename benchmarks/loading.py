"""The peak memory and processor time of loading one rank's shard, and the speed of repacking.

`python -m benchmarks.loading` needs no GPU. Each load runs in a process of its own, on one thread.
Of three loads, it prints the highest peak and the shortest time.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

import cutegen

RANKS, RANK = 8, 3
EXPERTS, HIDDEN, INTERMEDIATE = 64, 2048, 1024
LINEAR = 28672, 8192
SPLITS = "inner", "experts", "outputs", "inputs"
MEGABYTE = 1e6
Parts = dict[str, Tensor]


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _bytes(*shape: int, below: int = 256) -> Tensor:
    return torch.randint(1, below, shape, dtype=torch.uint8)


def _gptq(n: int, k: int, ordered: bool = False) -> Parts:
    columns = torch.arange(k) * (37 if ordered else 1) % k
    parts = {".qweight": _words(k // 8, n), ".scales": torch.rand(k // 128, n).half()}
    return parts | {".qzeros": _words(k // 128, n // 8), ".g_idx": (columns // 128).int()}


def _awq(n: int, k: int) -> Parts:
    parts = {".qweight": _words(k, n // 8), ".scales": torch.rand(k // 128, n).half()}
    return parts | {".qzeros": _words(k // 128, n // 8)}


def _packed(n: int, k: int) -> Parts:
    parts = {".weight_packed": _words(n, k // 8), ".weight_scale": torch.rand(n, k // 32).half()}
    return parts | {".weight_shape": torch.tensor([n, k])}


def _fp8(n: int, k: int) -> Parts:
    codes = _bytes(n, k, below=127).view(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale_inv": torch.rand(n // 128, k // 128)}


def _w8a8(n: int, k: int) -> Parts:
    return {".weight": _bytes(n, k).view(torch.int8), ".weight_scale": torch.rand(n, 1)}


def _nvfp4(n: int, k: int) -> Parts:
    scales = _bytes(n, k // 16, below=127).view(torch.float8_e4m3fn)
    return {
        ".weight": _bytes(n, k // 2),
        ".weight_scale": scales,
        ".weight_scale_2": torch.ones(()),
    }


def _mxfp4(n: int, k: int) -> Parts:
    scales = _bytes(n, k // 32, below=130)
    return {"_blocks": _bytes(n, k // 32, 16), "_scales": scales, "_bias": torch.rand(n).bfloat16()}


class Format(NamedTuple):
    settings: dict[str, Any] | None  # None is a checkpoint in floats, which is quantized to int4
    layer: Callable[[int, int], Parts]


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
_GROUP = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_GROUPS = {"group_0": {"targets": ["Linear"], "weights": _GROUP}}
_CHANNELS = {"num_bits": 8, "type": "int", "strategy": "channel"}
_TOKENS = _CHANNELS | {"strategy": "token", "dynamic": True}
_W8A8 = {"group_0": {"targets": ["Linear"], "weights": _CHANNELS, "input_activations": _TOKENS}}
FORMATS = {
    "gptq": Format(_GPTQ, _gptq),
    "act-order": Format(_GPTQ | {"desc_act": True}, lambda n, k: _gptq(n, k, ordered=True)),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 128}, _awq),
    "compressed": Format({"quant_method": "compressed-tensors", "config_groups": _GROUPS}, _packed),
    "fp8": Format({"quant_method": "fp8", "weight_block_size": [128, 128]}, _fp8),
    "w8a8": Format({"quant_method": "compressed-tensors", "config_groups": _W8A8}, _w8a8),
    "nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _nvfp4),
    "mxfp4": Format({"quant_method": "mxfp4"}, _mxfp4),
    "bf16": Format(None, lambda n, k: {".weight": torch.randn(n, k, dtype=torch.bfloat16)}),
}
FORMATS["plain"] = FORMATS["bf16"]  # Its experts stay in 16 bits.


def write(folder: Path, format: str, experts: int, linear: tuple[int, int] | None) -> None:
    """Write the layers "small", "linear" and "experts". The experts are all alike."""
    settings, layer = FORMATS[format]
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))

    def save(name: str, parts: Parts) -> None:
        save_file({name + x: parts[x] for x in parts}, folder / f"model.{name}.safetensors")

    save("small", layer(1024, 1024))
    if linear:
        save("linear", layer(*linear))
    up, down = (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    if format == "mxfp4":
        for name, shape in (("gate_up_proj", (2 * INTERMEDIATE, HIDDEN)), ("down_proj", down)):
            parts = layer(*shape)
            save(f"experts.{name}", {k: torch.stack([x] * experts) for k, x in parts.items()})
        return
    sizes = {".gate_proj": up, ".up_proj": up, ".down_proj": down}
    parts = {name + k: x for name, shape in sizes.items() for k, x in layer(*shape).items()}
    for expert in range(experts):
        save(f"experts.{expert}", parts)


class Load(NamedTuple):
    kept_bytes: int
    peak_bytes: int  # the rise in resident memory
    seconds: float


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _load(folder: Path, format: str, split: str) -> Load:
    torch.set_num_threads(1)
    quantized = FORMATS[format].settings is not None
    checkpoint = cutegen.nn.Checkpoint(folder, format=None if quantized else "int4")
    # The first load brings in torch's code, which would otherwise count as resident memory.
    checkpoint.linear("small", split="inputs", rank=RANK, world_size=RANKS)
    if format == "plain" and split in ("inner", "experts"):
        checkpoint = cutegen.nn.Checkpoint(folder)
    Path("/proc/self/clear_refs").write_text("5")  # This restarts the high-water mark.
    before, start = _status_bytes("VmRSS"), time.process_time()
    name = "experts" if split in ("inner", "experts") else "linear"
    layer = getattr(checkpoint, name)(name, split=split, rank=RANK, world_size=RANKS)
    seconds = time.process_time() - start
    return Load(sum(x.nbytes for x in layer.buffers()), _status_bytes("VmHWM") - before, seconds)


def load(folder: Path, format: str, split: str) -> Load:
    """Load one rank's shard in a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cutegen.nn"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_load, folder, format, split).result()


def repacking(format: str) -> float:
    """Return the stored bytes that are imported and packed in a second of processor time."""
    parts = {name[1:]: x for name, x in FORMATS[format].layer(8192, 8192).items()}
    method = {"gptq": "gptq", "act-order": "gptq", "compressed": "compressed_tensors"}
    read = getattr(cutegen.QuantizedWeight, f"from_{method.get(format, format)}")
    times = []
    for _ in range(5):
        start = time.process_time()
        cutegen.pack_weight(read(**parts))
        times.append(time.process_time() - start)
    return sum(x.nbytes for x in parts.values()) / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the experts, and N")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            experts, n = (round(arguments.scale * size) for size in (EXPERTS, LINEAR[0]))
            write(Path(folder), format, experts, (n, LINEAR[1]))
            for split in arguments.splits:
                loads = [load(Path(folder), format, split) for _ in range(3)]
                kept, peak = loads[0].kept_bytes, max(x.peak_bytes for x in loads)
                seconds = min(x.seconds for x in loads)
                print(
                    f"{format:10} {split:7}  keeps {kept / MEGABYTE:6.1f} MB  peaks at "
                    f"{peak / MEGABYTE:6.1f} MB  {peak / kept:5.2f} times  {seconds:5.2f} s",
                    flush=True,
                )
        if format in ("gptq", "act-order", "awq", "compressed"):
            print(f"{format:10} imports and packs {repacking(format) / MEGABYTE:.0f} MB/s")


if __name__ == "__main__":
    main()
