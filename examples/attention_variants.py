"""Attention variants as Python functions, which cutegen compiles into its kernels.

    python examples/attention_variants.py

The functions use only torch's operators, so they also run on tensors of indices, and in
FlexAttention. With a GPU this script runs each one. Without one it names their kernels.
"""

import math
from typing import Any

import torch
from torch import Tensor

import cutegen


def causal(batch: Tensor, head: Tensor, q_pos: Tensor, kv_pos: Tensor) -> Tensor:
    return kv_pos <= q_pos


def soft_cap(
    score: Tensor, batch: Tensor, head: Tensor, q_pos: Tensor, kv_pos: Tensor, *, cap: float
) -> Tensor:
    return cap * torch.tanh(score / cap)


def same_document(
    batch: Tensor, head: Tensor, q_pos: Tensor, kv_pos: Tensor, *, document: Tensor
) -> Tensor:
    """Attend causally within packed documents. `document` is [batch, positions]."""
    return (document[batch, q_pos] == document[batch, kv_pos]) & (kv_pos <= q_pos)


def prefix_lm(
    batch: Tensor, head: Tensor, q_pos: Tensor, kv_pos: Tensor, *, prefix: Tensor
) -> Tensor:
    """Show each sequence's first `prefix[batch]` keys to all queries, and the others causally."""
    return (kv_pos < prefix[batch]) | (kv_pos <= q_pos)


def t5_bias(
    score: Tensor, batch: Tensor, head: Tensor, q_pos: Tensor, kv_pos: Tensor, *, bias: Tensor
) -> Tensor:
    """Add T5's relative position bias. `bias` comes from `bias_by_distance`."""
    last = bias.shape[1] - 1
    return score + bias[head, (kv_pos - q_pos + last // 2).clamp(0, last)]


def bias_by_distance(embedding: Tensor, max_distance: int = 128) -> Tensor:
    """Spread a T5 encoder's [buckets, heads] biases to [heads, 2 * max_distance + 1].

    The buckets grow with the logarithm of the distance, and the last takes all from `max_distance`
    on. Looking them up here spares the kernel a logarithm for each score.
    """
    offset = torch.arange(-max_distance, max_distance + 1, device=embedding.device)
    distance, side = offset.abs(), len(embedding) // 2
    exact = side // 2  # so many distances have a bucket of their own
    share = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact)
    far = (exact + (share * (side - exact)).long()).clamp(max=side - 1)
    bucket = side * (offset > 0) + torch.where(distance < exact, distance, far)
    return embedding[bucket].T.contiguous()


def neighbourhood(
    batch: Tensor,
    head: Tensor,
    q_pos: Tensor,
    kv_pos: Tensor,
    *,
    height: int,
    width: int,
    radius: int,
) -> Tensor:
    """Attend to a square of pixels, as NATTEN does. At the image's edge it moves inward."""
    y = (q_pos // width).clamp(radius, height - 1 - radius)
    x = (q_pos % width).clamp(radius, width - 1 - radius)
    return ((kv_pos // width - y).abs() <= radius) & ((kv_pos % width - x).abs() <= radius)


def variants(batch: int, tokens: int, heads: int, device: str) -> dict[str, dict[str, Any]]:
    """Return each variant's keywords for `cutegen.attention`, with random tensors."""
    starts = torch.rand(batch, tokens, device=device) < 8 / tokens  # about nine documents
    prefix = torch.randint(tokens // 8, tokens // 2, (batch,), device=device, dtype=torch.int32)
    width = math.isqrt(tokens)
    image = {"height": math.ceil(tokens / width), "width": width, "radius": 6}
    return {
        "causal": {"mask_mod": causal},
        "soft-cap": {"score_mod": soft_cap, "mod_args": {"cap": 2.0}},
        "documents": {"mask_mod": same_document, "mod_args": {"document": starts.cumsum(1).int()}},
        "prefix-lm": {"mask_mod": prefix_lm, "mod_args": {"prefix": prefix}},
        "t5-bias": {
            "score_mod": t5_bias,
            "mod_args": {"bias": bias_by_distance(torch.randn(32, heads, device=device))},
        },
        "neighbourhood": {"mask_mod": neighbourhood, "mod_args": image},
    }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 2, 1024, 8, 128, device=device, dtype=torch.bfloat16)
    for name, options in variants(2, 1024, 8, device).items():
        print(f"{name}:", *cutegen.generator.plan(cutegen.attention, q, k, v, **options).kernels)
        if device == "cuda":
            print(f"  the output's norm is {cutegen.attention(q, k, v, **options).norm():.1f}")


if __name__ == "__main__":
    main()
