"""A small serving loop: a paged cache, chunked prefill, decoding in a CUDA graph and int4 experts.

The model has Qwen3-30B-A3B's sizes and random weights, which take 16 GB; --layers 4 needs little.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import cutegen

PAGE = 16  # tokens


class Sizes(NamedTuple):
    layers: int = 48
    hidden: int = 2048
    heads: int = 32
    kv_heads: int = 4
    dim: int = 128
    experts: int = 128
    top_k: int = 8
    intermediate: int = 768
    vocabulary: int = 151936
    batch: int = 16  # requests at once
    longest: int = 1280  # a request's tokens, a multiple of PAGE


class Step(NamedTuple):
    """The positions and KV cache addresses of one forward pass's tokens."""

    rows: slice  # the batch's rows that take part
    positions: Tensor  # [rows, tokens], or -1 in an idle row
    slots: Tensor  # [rows, tokens]: the KV cache's slot mapping
    table: Tensor  # [rows, pages]
    lengths: Tensor  # [rows]


def random_weight(*shape: int, gain: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(gain / shape[-1] ** 0.5)


def normalized(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:])


class Layer:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, hidden, intermediate = sizes, sizes.hidden, sizes.intermediate
        gain = sizes.layers**-0.5  # the tokens stay apart, so that they take different experts
        self.qkv = self.linear(
            random_weight((sizes.heads + 2 * sizes.kv_heads) * sizes.dim, hidden)
        )
        self.out = self.linear(random_weight(hidden, sizes.heads * sizes.dim, gain=gain))
        self.router = random_weight(sizes.experts, hidden)
        gate, up = random_weight(2, sizes.experts, intermediate, hidden)
        self.mix = self.experts(
            gate, up, random_weight(sizes.experts, hidden, intermediate, gain=gain)
        )
        pages = sizes.batch * sizes.longest // PAGE
        self.cache = self.router.new_zeros(2, pages, PAGE, sizes.kv_heads, sizes.dim)

    def linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return cutegen.nn.MarlinLinear(cutegen.quantize_weight(weight, "int4"))

    def experts(self, gate: Tensor, up: Tensor, down: Tensor) -> Callable[..., Tensor]:
        weights = [cutegen.quantize_weight(weight, "int4") for weight in (gate, up, down)]
        return cutegen.nn.Experts(cutegen.pack_experts(*weights))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step) -> Tensor:
        keys, values = self.cache
        cutegen.append_kv(k, v, keys, values, step.slots)
        out: Tensor = cutegen.paged_attention(q, keys, values, step.table, step.lengths)
        return out

    def __call__(self, x: Tensor, step: Step, cos: Tensor, sin: Tensor) -> Tensor:
        heads, kv_heads, dim = self.sizes[2:5]
        qk, v = self.qkv(normalized(x)).unflatten(2, (-1, dim)).split(heads + kv_heads, 2)
        qk = normalized(qk)
        q, k = torch.addcmul(qk * cos, qk.roll(dim // 2, 3), sin).split(heads, 2)
        x = x + self.out(self.attend(q, k, v, step).flatten(2))
        tokens = normalized(x)
        scores, ids = functional.linear(tokens, self.router).topk(self.sizes.top_k, sorted=False)
        return x + self.mix(tokens, scores.softmax(-1, torch.float32), ids)


class Model:
    def __init__(self, sizes: Sizes, layer: type[Layer] = Layer) -> None:
        torch.manual_seed(0)
        self.sizes = sizes
        self.embedding = random_weight(sizes.vocabulary, sizes.hidden, gain=sizes.hidden**0.5)
        self.head = random_weight(sizes.vocabulary, sizes.hidden)
        self.layers = [layer(sizes) for _ in range(sizes.layers)]
        self.frequencies = 1e6 ** -(torch.arange(0, sizes.dim, 2, device="cuda") / sizes.dim)

    def __call__(self, tokens: Tensor, positions: Tensor, rows: slice, table: Tensor) -> Tensor:
        """Return the logits after each row's last token."""
        pages = table[rows].gather(1, positions.clamp(min=0) // PAGE)
        slots = (pages * PAGE + positions % PAGE).masked_fill(positions < 0, -1)
        step = Step(rows, positions, slots, table[rows], positions[:, -1] + 1)
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        rotation = torch.cat([cos, cos], 3).bfloat16(), torch.cat([-sin, sin], 3).bfloat16()
        x = self.embedding[tokens]
        for layer in self.layers:
            x = layer(x, step, *rotation)
        return functional.linear(normalized(x[:, -1]), self.head)


@dataclass
class Request:
    prompt: list[int]
    wanted: int  # tokens to generate, at least 2
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


class Server:
    """Continuous batching. Decoding's state lives on the device, so one CUDA graph serves it."""

    def __init__(self, model: Model, chunk: int) -> None:
        batch, width = model.sizes.batch, model.sizes.longest // PAGE
        self.model, self.chunk = model, chunk
        self.free_pages = random.sample(range(batch * width), batch * width)
        self.running: dict[int, Request] = {}  # by row
        self.table = torch.zeros(batch, width, dtype=torch.int64, device="cuda")
        self.tokens = self.table.new_zeros(batch, 1)
        self.positions = self.table.new_full((batch, 1), -1)
        self.decoded, self.decoding_seconds = 0, 0.0
        self._decode()  # loads the kernels
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._decode()

    def _decode(self) -> None:
        logits = self.model(self.tokens, self.positions, slice(None), self.table)
        self.tokens.copy_(logits.argmax(1, keepdim=True))
        self.positions += self.positions >= 0

    def _admit(self, request: Request, row: int) -> None:
        count = -(-(len(request.prompt) + request.wanted) // PAGE)
        request.pages, self.free_pages = self.free_pages[:count], self.free_pages[count:]
        self.table[row, :count] = torch.tensor(request.pages)
        prompt = torch.tensor([request.prompt], device="cuda")
        positions = torch.arange(len(request.prompt), device="cuda")[None]
        for tokens, chunk_positions in zip(
            *(x.split(self.chunk, 1) for x in (prompt, positions)), strict=True
        ):
            logits = self.model(tokens, chunk_positions, slice(row, row + 1), self.table)
        request.answer.append(int(logits.argmax()))
        self.tokens[row], self.positions[row] = request.answer[0], len(request.prompt)
        self.running[row] = request

    def serve(self, requests: list[Request]) -> None:
        waiting = deque(requests)
        while waiting or self.running:
            for row in range(len(self.tokens)):
                if waiting and row not in self.running:
                    self._admit(waiting.popleft(), row)
            start = time.perf_counter()
            self.graph.replay()
            tokens = self.tokens.tolist()
            self.decoding_seconds += time.perf_counter() - start
            self.decoded += len(self.running)
            for row, request in list(self.running.items()):
                request.answer += tokens[row]
                if len(request.answer) == request.wanted:
                    self.free_pages += self.running.pop(row).pages
                    self.positions[row] = -1


@torch.no_grad()
def tokens_per_second(sizes: Sizes, requests: int, layer: type[Layer] = Layer) -> float:
    """Return the decoding throughput, for prompts of 512 to 1,024 tokens and answers of 128."""
    draw = random.Random(0)
    lengths = [draw.randint(512, 1024) for _ in range(requests)]
    server = Server(Model(sizes, layer), chunk=512)
    server.serve([Request(draw.choices(range(sizes.vocabulary), k=n), 128) for n in lengths])
    return server.decoded / server.decoding_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batch", type=int, default=16, help="requests at once")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--bundle", help="a folder from `cutegen build --model`")
    options = parser.parse_args()
    if min(options.layers, options.batch, options.requests) < 1:
        parser.error("every count must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and torch sees none")
    if options.bundle:
        cutegen.load(options.bundle)
    speed = tokens_per_second(Sizes(layers=options.layers, batch=options.batch), options.requests)
    print(f"{torch.cuda.get_device_name()}: decoded {speed:.0f} tokens per second")


if __name__ == "__main__":
    main()
