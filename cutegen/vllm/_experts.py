"""The experts' part of vLLM's modular MoE kernel, for each layout that it hands over.

vLLM's prepare and finalize steps move tokens between ranks. In the standard layout the experts get
[tokens, hidden] with each token's choices, and return the weighted sums. In the batched layout they
get [local experts, capacity, hidden] with each expert's count, and finalize does the weighting.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    RouterWeightApplication,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import cutegen
from cutegen.vllm import _private


class _Experts(_private.ChosenByHand, modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, *, experts: cutegen.PackedExperts, options: dict[str, Any], **rest: Any):
        """`options` are keyword arguments of `fused_moe`."""
        super().__init__(**rest)
        self.experts, self.options = experts, options


class CutegenExperts(_Experts):
    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def router_weight_application(self) -> Any:
        return RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """The op takes its workspace from torch's allocator, so only the output has a shape."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **same_as_at_construction: Any,
    ) -> None:
        cutegen.fused_moe(
            hidden_states,
            self.experts,
            topk_weights,
            topk_ids,
            expert_map=expert_map,
            router_weight_on_input=apply_router_weight_on_input,
            out=output,
            **self.options,
        )


class CutegenBatchedExperts(_Experts):
    """Treats each row as a token that chose one expert. A row past the count chose none."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_experts: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (local_experts, M, K)

    def apply(
        self, output: Tensor, hidden_states: Tensor, expert_tokens_meta: Any, **finalized_later: Any
    ) -> None:
        experts, capacity, _ = hidden_states.shape
        counts = expert_tokens_meta.expert_num_tokens[:experts, None]
        indices = torch.arange(max(experts, capacity), dtype=torch.int32, device=output.device)
        ids = indices[:experts, None].where(indices[:capacity] < counts, -1).view(-1, 1)
        ones = torch.ones(ids.shape, dtype=torch.float32, device=ids.device)
        rows, out = hidden_states.flatten(0, 1), output.view(len(ids), -1)
        cutegen.fused_moe(rows, self.experts, ones, ids, out=out, **self.options)
