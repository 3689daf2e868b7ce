"""Llama 4's MoE block, which predates transformers' experts interface.

This module imports transformers, so it is imported only to load such a model.
"""

from typing import Any

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe


class RoutedMoe(Llama4TextMoe):
    """The block with cutegen's experts. transformers' own gives every token to every expert."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


def experts_of(model: Any) -> list[str]:
    return [name for name, x in model.named_modules() if type(x) is Llama4TextExperts]


def prepare(model: Any, name: str) -> None:
    """Describe some experts as the interface would, and make their block ready for cutegen's."""
    experts = model.get_submodule(name)
    experts.is_transposed = experts.is_concatenated = experts.has_gate = True
    experts.has_bias, experts.router_weight_on_input = False, True
    experts._apply_gate = lambda x: experts.act_fn(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    model.get_submodule(name.rpartition(".")[0]).__class__ = RoutedMoe
