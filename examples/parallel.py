"""Tensor- and expert-parallel layers over torch.distributed, with two ranks on one GPU.

Each rank loads its part of a checkpoint's layers, and the parts' results are added up. NCCL wants a
GPU for each rank, so this uses Gloo; with more GPUs only the back end and the device change.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import cutegen

RANKS, HIDDEN, INTERMEDIATE, EXPERTS = 2, 512, 768, 8


def write_checkpoint(folder: Path) -> None:
    """Write one MLP and one MoE layer in floats. A quantized checkpoint loads the same way."""
    shapes = {
        "gate_proj": (INTERMEDIATE, HIDDEN),
        "up_proj": (INTERMEDIATE, HIDDEN),
        "down_proj": (HIDDEN, INTERMEDIATE),
    }
    tensors = {
        f"{layer}.{name}.weight": (torch.randn(n, k) / k**0.5).bfloat16()
        for layer in ("mlp", *(f"experts.{expert}" for expert in range(EXPERTS)))
        for name, (n, k) in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"hidden_act": "silu"}))


def mlp(checkpoint: cutegen.nn.Checkpoint, x: Tensor, **rank: Any) -> Tensor:
    """Run a column-parallel gate and up, then a row-parallel down. The caller all-reduces."""
    gate = checkpoint.linear("mlp.gate_proj", split="outputs", **rank)
    up = checkpoint.linear("mlp.up_proj", split="outputs", **rank)
    down = checkpoint.linear("mlp.down_proj", split="inputs", **rank)
    y: Tensor = down(torch.nn.functional.silu(gate(x)) * up(x))
    return y


@torch.no_grad()
def run(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    checkpoint = cutegen.nn.Checkpoint(folder, device="cuda", format="int4")
    torch.manual_seed(0)  # every rank has the same tokens and routing
    x = torch.randn(40, HIDDEN, device="cuda", dtype=torch.bfloat16)
    routing = torch.randn(40, EXPERTS, device="cuda").softmax(-1).topk(2)

    def experts(split: str, **rank: Any) -> Tensor:
        y: Tensor = checkpoint.experts("experts", split=split, **rank)(x, *routing)
        return y

    own = {"rank": rank, "world_size": RANKS}
    for name, part, whole in [
        ("tensor-parallel MLP", mlp(checkpoint, x, **own), mlp(checkpoint, x)),
        ("tensor-parallel experts", experts("inner", **own), experts("inner")),
        ("expert-parallel experts", experts("experts", **own), experts("experts")),
    ]:
        dist.all_reduce(total := part.float())
        if rank == 0:
            print(f"{name}: {(total - whole).norm() / whole.norm():.4f} from the whole layer")
    dist.destroy_process_group()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("it needs a GPU, and torch sees none")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        spawn(run, (Path(scratch),), RANKS)
