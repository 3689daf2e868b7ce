"""Linear and MoE layers. They take bf16 or fp16 with any leading dimensions, and return it."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.nn._packed_module import PackedModule
from cutegen.ops import _checks as check
from cutegen.ops import _routes as routes
from cutegen.ops import blockwise_gemm, fused_moe, marlin_gemm, quantize_fp8
from cutegen.ops._expert_weights import tensors_of
from cutegen.ops.marlin import token_type
from cutegen.ops.moe import check_power_of_two, checked_amax_limit
from cutegen.quant import PackedExperts, PackedWeight, QuantizedWeight, blockwise, pack_weight
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import AnyWeight
from cutegen.quant.row_major import FORMATS, RowMajorWeight


def _shape(weight: AnyWeight) -> tuple[int, ...]:
    if isinstance(weight, PackedWeight):
        return weight.shape
    return tuple((weight.values if isinstance(weight, RowMajorWeight) else weight.codes).shape)


def _format(weight: AnyWeight) -> str:
    if isinstance(weight, RowMajorWeight):
        name = FORMATS.get(weight.dtype, str(weight.dtype).removeprefix("torch."))
        return name if weight.input_scale is None else f"{name}-static"
    return str(weight._parts.header.packing) if isinstance(weight, PackedWeight) else "fp8-block"


def checked_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Check a bias and copy it to fp32, so that its dtype does not decide the kernel."""
    check.tensors(**{name: bias}, optional=True)
    routes.check_bias(name, bias, shape)
    return None if bias is None else bias.detach().to(torch.float32, copy=True)


def checked_rows(x: Tensor, columns: int) -> Tensor:
    check.tensors(x=x)
    check.dtype("x", x.dtype, check.TYPES_16_BIT)
    check.shape("x", x, (*x.shape[:-1], columns), "[..., in_features]")
    return x if x.dim() == 2 else x.reshape(-1, columns)


class LinearLayer(PackedModule):
    """The base class of the linear layers."""

    bias: Tensor | None
    _weight_type: ClassVar[type]

    @classmethod
    def _of(
        cls, weights: list[AnyWeight], others: dict[str, Tensor | None], options: dict[str, Any]
    ) -> Self:
        if not isinstance(weights[0], cls._weight_type):
            raise ArgumentTypeError(
                f"state holds a weight that is packed as {_format(weights[0])}, which "
                f"{cls.__name__} cannot run; it must come from a layer of that class"
            )
        return cls(*weights, **others, **options)

    def _sizes(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    @property
    def out_features(self) -> int:
        """The weight's N, the size of the output's last dimension."""
        return _shape(self._weight())[-2]

    @property
    def in_features(self) -> int:
        """The weight's K, the size of the input's last dimension."""
        return _shape(self._weight())[-1]

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={_format(self._weight())}"


class MarlinLinear(LinearLayer):
    """A linear layer with a weight-only quantized weight, such as W4A16, that runs `marlin_gemm`.

    The packed tensors are buffers. `.to()` moves them, and a cast such as `.half()` leaves them as
    they are. The layer has no `weight` attribute.

    Args:
        weight: [N, K], in any format. A `QuantizedWeight` is packed on its own device.
        bias: [N], in bf16, fp16 or fp32. The layer keeps a copy in fp32.
        activation_dtype: The dtype to quantize the input to, for W4A8 or W4A4, as in `marlin_gemm`.

    Raises:
        ArgumentError: The weight is a stack of experts, the bias has the wrong shape, or the
            weight's format does not allow this `activation_dtype`.

    Examples:
        >>> layer = cutegen.nn.MarlinLinear(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
        >>> layer.in_features, layer.out_features
        (256, 64)
    """

    _weight_type = PackedWeight

    def __init__(
        self,
        weight: QuantizedWeight | PackedWeight,
        bias: Tensor | None = None,
        *,
        activation_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        packed = weight if isinstance(weight, PackedWeight) else pack_weight(weight)
        if len(packed.shape) != 2:
            raise ArgumentError(f"weight has shape {list(packed.shape)}; it must be [N, K]")
        token_type(packed._parts, activation_dtype)
        self.activation_dtype = activation_dtype
        self._hold([packed], bias=checked_bias("bias", bias, packed.shape[:1]))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`, as [..., N] in the dtype of `x`.

        Args:
            x: [..., K] in bf16 or fp16, on the layer's GPU.

        Raises:
            ArgumentError: `x` has the wrong dtype, last dimension or device.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(64, 256, device="cuda"), "int4")
            >>> x = torch.randn(2, 5, 256, device="cuda", dtype=torch.bfloat16)
            >>> cutegen.nn.MarlinLinear(weight)(x).shape
            torch.Size([2, 5, 64])
        """
        weight = self._weight()
        rows = checked_rows(x, weight.shape[1])
        y = marlin_gemm(rows, weight, bias=self.bias, activation_dtype=self.activation_dtype)
        return y.view(*x.shape[:-1], y.shape[1])


class BlockwiseLinear(LinearLayer):
    """A W8A8 linear layer with DeepSeek-V3's FP8 block scales.

    It quantizes its input with `quantize_fp8`, then runs `blockwise_gemm`. `.to()` moves its
    buffers, and a cast such as `.half()` leaves them as they are.

    Args:
        weight: [N, K] in FP8, with one scale for each 128 x 128 block or one for the matrix. N is a
            multiple of 8 and K of 16.
        bias: [N], in bf16, fp16 or fp32. The layer keeps a copy in fp32.
        power_of_two: Round the activations' scales up to powers of two, as checkpoints with
            `scale_fmt: ue8m0` ask.

    Raises:
        ArgumentError: The weight has another format or size, or the bias has the wrong shape.
            `MarlinLinear` takes any weight.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(128, 256), "fp8-block")
        >>> layer = cutegen.nn.BlockwiseLinear(weight)
        >>> layer.in_features, layer.out_features
        (256, 128)
    """

    _weight_type = BlockwiseWeight
    codes: Tensor
    scales: Tensor
    power_of_two = False  # a layer that was pickled without this attribute takes the default

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, *, power_of_two: bool = False
    ) -> None:
        super().__init__()
        check.flag("power_of_two", power_of_two)
        self.power_of_two = power_of_two
        packed = weight if isinstance(weight, BlockwiseWeight) else blockwise.pack_matrix(weight)
        experts, n, k = packed.codes.shape
        if experts != 1 or n % 8 or k % 16:
            raise ArgumentError(
                f"weight is {weight}; it must be one matrix whose N is a multiple of 8 and K of "
                "16. MarlinLinear takes any N and K"
            )
        self._hold([packed], bias=checked_bias("bias", bias, (n,)))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`, as [..., N] in the dtype of `x`.

        Args:
            x: [..., K] in bf16 or fp16, on the layer's GPU.

        Raises:
            ArgumentError: `x` has the wrong dtype, last dimension or device.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(128, 256, device="cuda"), "fp8-block")
            >>> x = torch.randn(2, 5, 256, device="cuda", dtype=torch.bfloat16)
            >>> cutegen.nn.BlockwiseLinear(weight)(x).shape
            torch.Size([2, 5, 128])
        """
        weight = self.codes[0].view(check.E4M3), self.scales[0]
        rows = checked_rows(x, weight[0].shape[1])
        quantized = quantize_fp8(rows, power_of_two=self.power_of_two)
        y = blockwise_gemm(*quantized, *weight, bias=self.bias, out_dtype=x.dtype)
        return y.view(*x.shape[:-1], y.shape[1])


def _check_arithmetic(experts: PackedExperts, activation: str, dtype: torch.dtype | None) -> None:
    """Refuse an activation or an `activation_dtype` that `fused_moe` would refuse in every call."""
    up, down = experts._up, experts._down
    routes.check_gate(activation, gated=_shape(up)[1] > _shape(down)[2])
    tensors_of(experts, dtype)
    for weight in (up, down):
        if isinstance(weight, PackedWeight):
            token_type(weight._parts, dtype)


class Experts(PackedModule):
    """The experts of an MoE layer, without the router. It runs `fused_moe`.

    `.to()` moves its buffers. A cast such as `.half()` converts 16-bit experts to the other 16-bit
    dtype, and leaves quantized ones as they are.

    Args:
        experts: The result of `pack_experts`, whose weights the layer shares.
        activation: The name of one of `fused_moe`'s built-in activations, such as "silu".
        expert_map: For expert parallelism, [global experts]: each one's local index, or -1.
        router_weight_on_input: Apply the router's weights to the experts' input, not their output.
        activation_dtype: The dtype that runs 4-bit experts as W4A8 or W4A4, as in `marlin_gemm`.
        power_of_two: With FP8 blocks, round the activations' scales up to powers of two.
        amax_limit: With W8A8 and a scale per token, a bound on the magnitude that a scale covers.

    Raises:
        ArgumentError: An option has an illegal value, or does not suit the experts' format.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128), "int4")
        >>> cutegen.nn.Experts(cutegen.pack_experts(weight, weight, weight)).num_experts
        4
    """

    _prefixes = ("up_", "down_")
    _others = ("up_bias", "down_bias", "expert_map")
    _w8a8_options = ("activation_dtype", "amax_limit")
    up_bias: Tensor | None
    down_bias: Tensor | None
    expert_map: Tensor | None
    power_of_two = False  # a layer that was pickled without this attribute takes the default
    amax_limit: float | None = None

    def __init__(
        self,
        experts: PackedExperts,
        *,
        activation: str = "silu",
        expert_map: Tensor | None = None,
        router_weight_on_input: bool = False,
        activation_dtype: torch.dtype | None = None,
        power_of_two: bool = False,
        amax_limit: float | None = None,
    ) -> None:
        super().__init__()
        check.instance("experts", experts, PackedExperts, "pack_experts")
        check.tensors(expert_map=expert_map, optional=True)
        check.flag("router_weight_on_input", router_weight_on_input)
        routes.check_activation(activation)
        routes.check_map(expert_map)
        _check_arithmetic(experts, activation, activation_dtype)
        check_power_of_two(power_of_two, experts)
        self.power_of_two = power_of_two
        self.activation, self.activation_dtype = activation, activation_dtype
        self.router_weight_on_input = router_weight_on_input
        up, down = experts._up, experts._down
        self.amax_limit = None if amax_limit is None else checked_amax_limit(amax_limit, up, down)
        self._hold(
            [up, down],
            up_bias=checked_bias("up_bias", experts._up_bias, _shape(up)[:2]),
            down_bias=checked_bias("down_bias", experts._down_bias, _shape(down)[:2]),
            expert_map=None if expert_map is None else expert_map.to(torch.int32, copy=True),
        )

    @classmethod
    def _of(
        cls, weights: list[AnyWeight], others: dict[str, Tensor | None], options: dict[str, Any]
    ) -> Self:
        packed = PackedExperts(weights[0], weights[1], others["up_bias"], others["down_bias"])
        return cls(packed, **{"expert_map": others["expert_map"], **options})

    def _sizes(self) -> tuple[int, ...]:
        return _shape(self._weight("down_"))[:2]

    @property
    def num_experts(self) -> int:
        """The number of local experts, which are those that this layer holds."""
        return _shape(self._weight("down_"))[0]

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts, with the shape and dtype of `x`.

        Args:
            x: [..., hidden] in bf16 or fp16, on the layer's GPU.
            topk_weights: [..., top_k], the router's weights.
            topk_ids: [..., top_k] in int32 or int64. An id with no local expert adds nothing.

        Raises:
            ArgumentError: A tensor has the wrong dtype, shape or device.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128, device="cuda"), "int4")
            >>> layer = cutegen.nn.Experts(cutegen.pack_experts(weight, weight, weight))
            >>> x = torch.randn(2, 5, 128, device="cuda", dtype=torch.bfloat16)
            >>> topk_weights, topk_ids = torch.randn(2, 5, 4, device="cuda").softmax(-1).topk(2)
            >>> layer(x, topk_weights, topk_ids).shape
            torch.Size([2, 5, 128])
        """
        up, down = self._weight("up_"), self._weight("down_")
        check.tensors(topk_weights=topk_weights, topk_ids=topk_ids)
        gates, ids = (torch.atleast_2d(each).flatten(0, -2) for each in (topk_weights, topk_ids))
        experts = PackedExperts(up, down, self.up_bias, self.down_bias)
        return fused_moe(
            checked_rows(x, _shape(down)[1]), experts, gates, ids,
            activation=self.activation, expert_map=self.expert_map,
            router_weight_on_input=self.router_weight_on_input,
            activation_dtype=self.activation_dtype, power_of_two=self.power_of_two,
            amax_limit=self.amax_limit,
        ).view(x.shape)  # fmt: skip

    def extra_repr(self) -> str:
        down = self._weight("down_")
        sizes = "experts={}, hidden={}, inner={}".format(*_shape(down))
        biased = self.up_bias is not None or self.down_bias is not None
        return f"{sizes}, bias={biased}, activation={self.activation}, format={_format(down)}"
