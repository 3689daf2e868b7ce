"""cutegen.nn.Checkpoint"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, CheckpointError, UnsupportedError
from cutegen._numbers import as_int
from cutegen.model import architecture, schemes
from cutegen.model.config import Config
from cutegen.model.schemes import Scheme
from cutegen.nn import _assembly as assembly
from cutegen.nn import _stored
from cutegen.nn._assembly import Matrix
from cutegen.nn._layers import BlockwiseLinear, Experts, MarlinLinear
from cutegen.nn._tensors import Tensors
from cutegen.quant import QuantizedWeight
from cutegen.quant.stacks import every_other_row

# Of an expert's gate, up and down.
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class _Rank(NamedTuple):
    split: str | None
    rank: int
    world_size: int

    @classmethod
    def checked(cls, split: str | None, splits: Sequence[str], rank: int, size: int) -> "_Rank":
        rank, size = as_int("rank", rank, minimum=0), as_int("world_size", size, minimum=1)
        if split not in (*splits, *[None] * (size == 1)):
            raise ArgumentError(f"split is {split!r}; it must be {splits[0]!r} or {splits[1]!r}")
        if rank >= size:
            raise ArgumentError(f"rank is {rank}; it must be less than world_size = {size}")
        return cls(split, rank, size)

    def part(self, split: str, size: int) -> range:
        if split != self.split:
            return range(size)
        if size % self.world_size:
            raise ArgumentError(
                f"world_size is {self.world_size}; it must divide the layer's {split}, {size}"
            )
        share = size // self.world_size
        return range(self.rank * share, (self.rank + 1) * share)


class Checkpoint:
    """A folder with config.json and safetensors files. A layer is read when it is asked for.

    Args:
        folder: As transformers saves it, or a quantiser.
        device: Where the layers are packed and kept. A GPU packs much faster.
        format: Quantise the layers that are stored in floats, as `quantize_weight` does with
            `group_size` and `zero_point`. Without it they are refused.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: torch.device | str | int = "cpu",
        format: str | None = None,
        group_size: int | None = 128,
        zero_point: bool = False,
    ) -> None:
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise UnsupportedError(
                f"device is {device}, but torch sees no GPU; try `cutegen doctor`"
            )
        self._config = Config.read(folder)
        self._schemes = schemes.read(self._config)
        self._fallback = None if format is None else Scheme.named(format, group_size, zero_point)
        self._tensors = Tensors(self._config.whole.path.parent, torch.device(device))

    def __contains__(self, name: object) -> bool:
        """Whether it has a tensor of this name."""
        return name in self._tensors

    def tensor(self, name: str) -> Tensor:
        """As it is stored, such as "model.norm.weight"."""
        return self._tensors[name]

    def is_quantized(self, name: str) -> bool:
        """Whether a linear layer, or a layer's experts, are stored quantised."""
        parts = "", ".gate_up_proj", *(f".0.{names[1]}" for names in _PROJECTIONS)
        return any(_stored.is_quantized(self._tensors, name + part) for part in parts)

    def weight(self, name: str) -> QuantizedWeight:
        """A linear layer's, unpacked."""
        return self._matrix(name).weight

    def linear(
        self, name: str, *, split: str | None = None, rank: int = 0, world_size: int = 1
    ) -> MarlinLinear | BlockwiseLinear:
        """The layer of this name, such as "model.layers.0.self_attn.q_proj".

        Ranks may `split` its "outputs", or its "inputs" and then add their results up.
        """
        own = _Rank.checked(split, ("outputs", "inputs"), rank, world_size)
        matrix = self._matrix(name)
        n, k = matrix.weight.shape[-2:]
        return assembly.linear(matrix, own.part("outputs", n), own.part("inputs", k))

    def experts(
        self,
        name: str,
        *,
        split: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        **options: Any,
    ) -> Experts:
        """The experts of this name, such as "model.layers.0.mlp.experts".

        Ranks may `split` the "experts", or each one's "inner" width; then they add their results
        up. `options` go to `Experts`. The activation is the config's unless they give one.
        """
        own = _Rank.checked(split, ("inner", "experts"), rank, world_size)
        gate, up, down, count = self._expert_matrices(name, own)
        if "activation" not in options:
            options["activation"] = architecture.activation_of(self._config.text, name)
        on_input = architecture.router_weight_on_input(self._config.text)
        options.setdefault("router_weight_on_input", on_input)
        if len(kept := own.part("experts", count)) < count:
            numbers = torch.arange(count) - kept.start
            options["expert_map"] = numbers.where((numbers >= 0) & (numbers < len(kept)), -1)
        inner = own.part("inner", up.weight.shape[1])
        return Experts(assembly.experts(gate, up, down, inner), **options)

    def _expert_matrices(self, name: str, own: _Rank) -> tuple[Matrix | None, Matrix, Matrix, int]:
        """Those of this rank's experts, and the number of all."""
        if f"{name}.gate_up_proj_bias" in self:  # gpt-oss stacks them, and alternates gate and up
            both, down = (self._matrix(f"{name}.{x}", "_") for x in ("gate_up_proj", "down_proj"))
            kept = own.part("experts", count := both.weight.shape[0])
            both, down = (matrix.shard(0, kept) for matrix in (both, down))
            assert both.bias is not None
            gate, up = (
                Matrix(every_other_row(both.weight, x), both.bias[:, x::2], both.scheme)
                for x in (0, 1)
            )
            return gate, up, down, count
        for names in _PROJECTIONS:
            count = 0
            while self._has(f"{name}.{count}.{names[1]}"):
                count += 1
            if count:
                kept, gated = own.part("experts", count), self._has(f"{name}.0.{names[0]}")
                *gates, up, down = (self._stacked(name, x, kept) for x in names[not gated :])
                return gates[0] if gated else None, up, down, count
        raise CheckpointError(
            f"{self._tensors.folder} has no experts {name}: no tensor's name starts with "
            f"{name}.0.up_proj, {name}.0.w3 or {name}.gate_up_proj_bias"
        )

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self or _stored.is_quantized(self._tensors, name)

    def _stacked(self, name: str, projection: str, kept: range) -> Matrix:
        each = [self._matrix(f"{name}.{expert}.{projection}") for expert in kept]
        if len({(weight.shape, bias is None, scheme) for weight, bias, scheme in each}) > 1:
            raise CheckpointError(
                f"{self._tensors.folder}: {name}.*.{projection} differ in shape, format or bias"
            )
        return assembly.stacked(each)

    def _matrix(self, name: str, joint: str = ".") -> Matrix:
        bias, where = self._tensors.get(f"{name}{joint}bias"), f"{self._tensors.folder}: {name}"
        try:
            if not _stored.is_quantized(self._tensors, name):
                values = self.tensor(f"{name}.weight") if joint == "." else self.tensor(name).mT
                if self._fallback is None:
                    raise CheckpointError(f"{where} is stored in floats; give a format to make")
                return assembly.quantized(values, bias, self._fallback)
            if (scheme := schemes.of_layer(self._schemes, name)) is None:
                raise CheckpointError(f"{where} is quantised, but no quantization_config says how")
            return Matrix(_stored.weight(self._tensors, name, scheme), bias, scheme)
        except ArgumentError as error:
            raise CheckpointError(f"{where}: {error}") from error
