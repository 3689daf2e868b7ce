"""One call of an expert layer, as its plan sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from cutegen.core.expr import Bound
from cutegen.core.tensors import TensorInfo
from cutegen.emitters.activations import Activation


class ExpertWeight(NamedTuple):
    """One GEMM's row-major weights."""

    values: TensorInfo  # [E, N, K], with FP8 as uint8
    scales: TensorInfo | None  # [E, N], or [E, N / 128, K / 128] for blocks
    input_scale: TensorInfo | None = None  # [1]: the activations' static scale


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerCall:
    out: TensorInfo
    x: TensorInfo
    up_bias: TensorInfo | None
    down_bias: TensorInfo | None
    topk_weights: TensorInfo
    topk_ids: TensorInfo
    expert_map: TensorInfo | None
    activation: str | Bound
    router_weight_on_input: bool
    x_scale: TensorInfo | None = None  # if x is quantized already

    @property
    def function(self) -> Bound | None:
        """The caller's own activation, with its arguments."""
        return None if isinstance(self.activation, str) else self.activation

    @property
    def kernel_activation(self) -> Activation:
        return self.activation if isinstance(self.activation, str) else self.activation.functor

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def top_k(self) -> int:
        return int(self.topk_ids.shape[1])

    @property
    def assignments(self) -> int:
        """The number of token-expert pairs, which is the number of rows of both GEMMs."""
        return self.tokens * self.top_k

    def global_experts(self, local_experts: int) -> int:
        """Return the number of experts that the router chooses among."""
        return local_experts if self.expert_map is None else self.expert_map.shape[0]
