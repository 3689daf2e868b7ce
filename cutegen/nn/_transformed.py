"""Modules that transform activations as the model runs, in plain torch ops."""

import torch
from torch import Tensor
from torch.nn import Identity, Module

from cutegen._errors import ArgumentTypeError
from cutegen.ops import _checks as check


class Rotation(Module):
    """Multiplies each block of the last dimension by one square matrix, in fp32."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x: Tensor) -> Tensor:
        blocks: Tensor = x.float().unflatten(-1, (-1, len(self.matrix)))
        return (blocks @ self.matrix.float()).flatten(-2).to(x.dtype)


class Scaled(Module):
    """Divides each channel of a module's output, as AWQ does behind an activation function."""

    scales: Tensor

    def __init__(self, act: Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return torch.div(self.act(x), self.scales).to(x.dtype)


class TransformedLinear(Module):
    """A linear layer between two transforms of its activations, as QuIP and SpinQuant need.

    `Checkpoint.linear` and `from_pretrained` make one where a checkpoint asks for it. Its state has
    the transforms' tensors too, and loads with `load_state_dict`.

    Args:
        layer: One of cutegen's linear layers, or a `torch.nn.Linear`.
        before: The module that transforms the input, if any.
        after: The module that transforms the output, if any.

    Raises:
        ArgumentError: An argument is not a module, or `layer` is not a linear one.

    Examples:
        >>> layer = cutegen.nn.MarlinLinear(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
        >>> cutegen.nn.TransformedLinear(layer, after=torch.nn.Tanh()).out_features
        64
    """

    def __init__(
        self, layer: Module, *, before: Module | None = None, after: Module | None = None
    ) -> None:
        super().__init__()
        self.before: Module = Identity() if before is None else before
        self.layer = layer
        self.after: Module = Identity() if after is None else after
        for name in ("before", "layer", "after"):
            check.instance(name, getattr(self, name), Module, "torch.nn.Module")
        if not hasattr(layer, "in_features"):
            raise ArgumentTypeError(
                f"layer is of type {type(layer).__name__}; it must be a linear layer"
            )
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x: Tensor) -> Tensor:
        """Return `after(layer(before(x)))`.

        Args:
            x: [..., K], as the layer takes it.

        Examples:
            >>> layer = cutegen.nn.TransformedLinear(torch.nn.Linear(8, 4), before=torch.nn.Tanh())
            >>> layer(torch.randn(3, 8)).shape
            torch.Size([3, 4])
        """
        y: Tensor = self.after(self.layer(self.before(x)))
        return y
