"""What a case of the check is: random inputs, a call on them, and its fp64 reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
# Bounds on a row's relative error. Each is about twice what rounding gives at worst.
EXACT = 0.0
ONE_ROUNDING = 0.005  # of the result, to 16 bits
FEW_ROUNDINGS = 0.012  # also of weights, probabilities or an intermediate result
QUANTIZED = 0.06  # of the result or of an operand, to 8 bits
QUANTIZED_TWICE = 0.12

Sizes = Mapping[str, int]
Results = Tensor | tuple[Tensor, ...]


class Draw:
    """Random tensors on one device, which are the same in every run."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._options: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(0),
        }

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1) -> Tensor:
        return torch.randn(shape, **self._options).mul_(std).to(dtype)

    def scales(self, *shape: int) -> Tensor:
        """Return float32 factors from 0.5 to 1.5, which are no powers of two."""
        return torch.rand(shape, **self._options) + 0.5

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, **self._options).int()

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Trial:
    """One call, and how to judge it.

    Attributes:
        call: The op with all its inputs, so that a deep copy works on other memory.
        expected: Computes the reference without cutegen's kernels. NaN marks unspecified elements.
        bound: The largest relative error that a row may have.
        decode: Turns the call's results into the form of the reference.
    """

    call: partial[Any]
    expected: Callable[[], Results]
    bound: float
    decode: Callable[[Any], Results] = lambda results: results


@dataclass(frozen=True)
class Case:
    """A call at two sizes.

    Attributes:
        make: Takes a `Draw` and the sizes as keywords.
        small: Sizes that leave partial tiles in every dimension.
        large: Sizes like a model's, at which a CTA takes several tiles. The call is timed on these.
        for_opt_in: Run it only on targets where an opt-in kernel can serve it.
        only_choice: Run only the kernels that it chooses, since another case has all the configs.
    """

    name: str
    make: Callable[..., Trial]
    small: Sizes
    large: Sizes
    for_opt_in: bool = False
    only_choice: bool = False

    def trial(self, is_large: bool, device: str) -> Trial:
        return self.make(Draw(device), **(self.large if is_large else self.small))

    @property
    def title(self) -> str:
        return " ".join([self.name, *(f"{name}={size}" for name, size in self.large.items())])


def parts(results: Results) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def worst_error(results: Results, expected: Results) -> float:
    """Return the largest relative norm of any row's error, or infinity for a NaN."""
    worst = 0.0
    for result, reference in zip(parts(results), parts(expected), strict=True):
        if result.shape != reference.shape:
            return torch.inf
        reference = reference.double()
        error = (result.double() - reference).masked_fill_(reference.isnan(), 0).norm(dim=-1)
        norms = reference.nan_to_num().norm(dim=-1)
        # A row that happens to be near zero still has the rounding errors of a usual one.
        ratios = error / norms.clamp(min=float(norms.mean()) / 16)
        worst = max(worst, float(ratios.nan_to_num(torch.inf, torch.inf).max()))
    return worst
