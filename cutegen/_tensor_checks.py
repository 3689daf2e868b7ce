"""Checks on tensors that the ops and the weight formats share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError


def dense(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; it must be a tensor")
    if value.layout != torch.strided:
        raise ArgumentTypeError(f"{name} has the layout {value.layout}; it must be dense")
    return value


def one_device(**named: Any) -> None:
    given = [(name, value.device) for name, value in named.items() if isinstance(value, Tensor)]
    for name, device in given[1:]:
        first, home = given[0]
        if device != home:
            raise ArgumentError(
                f"{name} is on {device} and {first} is on {home}; all tensors must be on the same "
                "device"
            )


def shape(name: str, tensor: Tensor, expected: Sequence[int], meaning: str) -> None:
    """Require a shape whose dimensions `meaning` names, as in "[M, K]"."""
    if tuple(tensor.shape) != tuple(expected):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must be {meaning} = {list(expected)}"
        )


def matches(name: str, tensor: Tensor, expected: Sequence[int], reason: str) -> None:
    """Require a shape that follows from another argument, as `reason` explains."""
    if tuple(tensor.shape) != tuple(expected):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; expected {list(expected)}, because {reason}"
        )
