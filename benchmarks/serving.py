"""The serving example beside the same loop in bf16 on PyTorch: `python -m benchmarks.serving`"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import command
from examples import serve


class TorchLayer(serve.Layer):
    """SDPA cannot follow a page table, so each row of the batch has its keys in one piece."""

    shared: ClassVar[list[Any]] = []  # a step, with the indices and the mask that its layers share

    def linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(functional.linear, weight=weight)

    def experts(self, gate: Tensor, up: Tensor, down: Tensor) -> Callable[..., Tensor]:
        both, ends = torch.cat([gate, up], 1), torch.arange(1, len(up) + 1, device=up.device)

        def mix(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            experts, order = ids.flatten().sort()
            offsets = torch.searchsorted(experts, ends, out_int32=True)
            rows = x.flatten(0, -2)[order // ids.shape[-1]]
            first, second = functional.grouped_mm(rows, both.mT, offs=offsets).chunk(2, 1)
            parts = functional.grouped_mm(functional.silu(first) * second, down.mT, offs=offsets)
            parts = torch.empty_like(parts).index_copy_(0, order, parts).view(*ids.shape, -1)
            return (weights.to(x.dtype).unsqueeze(-2) @ parts).squeeze(-2)

        return mix

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: serve.Step) -> Tensor:
        sizes, (rows, tokens, _, dim) = self.sizes, q.shape
        keys, values = self.cache.view(2, sizes.batch, sizes.kv_heads, -1, dim)[:, step.rows]
        if not self.shared or self.shared[0] is not step:
            places = step.positions.clamp(min=0)[:, None, :, None]
            seen = torch.arange(sizes.longest, device=q.device) <= places
            self.shared[:] = (
                step,
                places.expand(-1, sizes.kv_heads, -1, dim),
                seen.to(q.dtype).log(),
            )
        _, places, bias = self.shared
        keys.scatter_(2, places, k.transpose(1, 2))
        values.scatter_(2, places, v.transpose(1, 2))
        attention = functional.scaled_dot_product_attention
        if tokens == 1:  # a KV head's query heads act as its queries, so its keys are read once
            return attention(q.view(rows, sizes.kv_heads, -1, dim), keys, values, bias).reshape(
                q.shape
            )
        return attention(q.transpose(1, 2), keys, values, bias, enable_gqa=True).transpose(1, 2)


def main() -> None:
    command.need_gpu()
    sizes, speeds = serve.Sizes(), {}
    for name, layer in (("cutegen", serve.Layer), ("torch", TorchLayer)):
        speeds[name] = serve.tokens_per_second(sizes, sizes.batch, layer)
        print(f"{name}: {speeds[name]:.0f} tokens per second", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}: ratio {speeds['cutegen'] / speeds['torch']:.2f}")


if __name__ == "__main__":
    command.run(main)
