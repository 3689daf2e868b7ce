"""A checkpoint's run-time transforms: compressed-tensors' matrices and AWQ's activation scales."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Identity, Module, Sequential

from cutegen._errors import ArgumentError, CheckpointError
from cutegen.model import schemes
from cutegen.model.config import Config
from cutegen.model.schemes.transforms import LINEAR_LOCATIONS, Transform
from cutegen.nn._accounting import ACTIVATION_MODULES, LayerTensors
from cutegen.nn._stored import floats
from cutegen.nn._tensors import Tensors
from cutegen.nn._transformed import Rotation, Scaled, TransformedLinear

_Layer = TypeVar("_Layer", bound=Module)
# The layers that follow an MLP's activation, in the models whose activation AWQ scales.
_BEHIND_ACTIVATION = "c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out"


class StoredTransforms:
    """Finds the transforms of a module by its stored name and its classes' names."""

    def __init__(self, config: Config, tensors: Tensors, device: torch.device) -> None:
        self._transforms, self._tensors = schemes.read_transforms(config), tensors
        self._is_awq = any(scheme.storage == "awq" for scheme in schemes.read(config))
        self._device = device
        self._matrices: dict[tuple[object, ...], Tensor] = {}

    def of(self, name: str, classes: Collection[str]) -> list[Transform]:
        return [each for each in self._transforms if each.matches(name, classes)]

    def of_keys(self) -> Transform | None:
        """Return a transform of the KV cache's keys, if the model has one."""
        return next((each for each in self._transforms if each.location == "k_cache"), None)

    def names(self, name: str, classes: Collection[str]) -> list[str]:
        """Return the names under which a module may store its transforms."""
        return [
            f"{name}.{each.name}.{part}"
            for each in self.of(name, classes)
            for part in (("weight", "perm") if each.permuted else ("weight",))
        ]

    def claim(self, layer: LayerTensors, classes: Collection[str], applied: bool) -> None:
        """Account for a layer's transforms, or refuse them if its reader will not apply them."""
        classes = classes or ["Linear"]
        if not applied:
            self.refuse(layer.name, classes)
        layer.count_as_read(self.names(layer.name, classes))

    def refuse(self, name: str, classes: Collection[str]) -> None:
        for each in self.of(name, classes):
            if each.location in LINEAR_LOCATIONS:
                raise CheckpointError(
                    f"{each.source}, which transforms the {each.location} of {name} at run time; "
                    "only whole linear layers, from Checkpoint.linear or from_pretrained, do that"
                )

    def around(
        self, layer: _Layer, name: str, shape: tuple[int, int], rows: range, columns: range
    ) -> _Layer | TransformedLinear:
        """Return a shard of an [N, K] layer with all that its input and output need."""
        n, k = shape
        ends = self.matrix(name, "input", k, columns), self.matrix(name, "output", n, rows)
        before: Module | None
        before, after = (None if matrix is None else Rotation(matrix) for matrix in ends)
        parent, _, own = name.rpartition(".")
        for act in ACTIVATION_MODULES if own in _BEHIND_ACTIVATION else ():
            if (scales := self.act_scales(f"{parent}.{act}", [k])) is not None:
                scaled = Scaled(Identity(), scales[columns.start : columns.stop].clone())
                before = scaled if before is None else Sequential(scaled, before)
        return wrapped(layer, before, after)

    def has_act_scales(self, name: str) -> bool:
        is_activation = name.rpartition(".")[2] in ACTIVATION_MODULES
        return self._is_awq and is_activation and f"{name}.scales" in self._tensors

    def act_scales(self, name: str, widths: Collection[int]) -> Tensor | None:
        """Return the divisors of an activation's output, or None if they change nothing."""
        if not self.has_act_scales(name):
            return None
        where = f"{self._tensors.folder}: {name}.scales"
        scales = floats(where, self._tensors[f"{name}.scales"]).float()
        if (scales == 1).all():
            return None
        if scales.ndim != 1 or len(scales) not in widths:
            raise CheckpointError(
                f"{where} has shape {list(scales.shape)}; expected one value for each channel of "
                "the MLP's activation"
            )
        if not (scales.isfinite() & (scales != 0)).all():
            raise CheckpointError(f"{where} divides, so its values must be finite and not zero")
        return scales

    def matrix(self, name: str, location: str, width: int, part: range) -> Tensor | None:
        """Return the fp32 matrix that multiplies blocks of a linear layer's input or output."""
        found = [x for x in self.of(name, ["Linear"]) if x.location == location]
        if not found:
            return None
        transform, size = found[0], found[0].block or width
        if len(found) > 1:
            raise CheckpointError(
                f"{transform.source}, and group {found[1].group} transforms the {location} of "
                f"{name} too; a saved config does not keep their order"
            )
        if width % size:
            raise CheckpointError(
                f"{transform.source}, whose blocks of {size} do not divide the {width} "
                f"{location}s of {name}"
            )
        if part.start % size or len(part) % size:
            raise ArgumentError(
                f"world_size leaves a rank {len(part)} {location}s of {name}; that must be a "
                f"multiple of {size}, the size of their transform"
            )
        parts = ("weight", [size, size]), ("perm", [size])
        sources = [self._source(transform, name, *each) for each in parts[: 1 + transform.permuted]]
        if (key := (transform, size, *sources)) not in self._matrices:
            # A matrix can be larger than its layer, so equal ones share their memory.
            matrix = self._matrix(transform, f"{name}.{transform.name}", size, *sources)
            equal = (x for x in self._matrices.values() if torch.equal(x, matrix))
            self._matrices[key] = next(equal, matrix)
        return self._matrices[key]

    def _matrix(
        self, transform: Transform, own: str, size: int, weight: str | None, perm: str | None = None
    ) -> Tensor:
        folder = self._tensors.folder
        if weight is not None:
            matrix = floats(f"{folder}: {weight}", self._tensors[weight]).float()
            if not matrix.isfinite().all():
                raise CheckpointError(f"{folder}: {weight} has a value that is not finite")
        elif transform.kind == "hadamard" and not transform.learned and size.bit_count() == 1:
            matrix = _sylvester(size, self._device)
        else:
            raise CheckpointError(f"{folder} has no tensor {own}.weight")
        if transform.kind == "random-matrix":  # its inverse is stored as a matrix of its own
            return matrix
        if transform.permuted:
            order = self._tensors[perm or f"{own}.perm"]
            if sorted(order.tolist()) != list(range(size)):
                raise CheckpointError(f"{folder}: {perm} is not a permutation")
            matrix = matrix[order.long()][:, order.long()]
        normalized: Tensor = (matrix.T if transform.inverse else matrix) / size**0.5
        return normalized.contiguous()

    def _source(self, transform: Transform, name: str, part: str, shape: list[int]) -> str | None:
        """Name a module's own copy of a tensor, or else the one that its group has for that size.

        A group's tensors are tied, and transformers saves only the first of each.
        """
        own = f"{name}.{transform.name}.{part}"
        if own in self._tensors:
            if (stored := self._tensors.shape(own)) != shape:
                raise CheckpointError(
                    f"{self._tensors.folder}: {own} has shape {stored}; expected {shape}"
                )
            return own
        tied = (
            stored
            for each in self._transforms
            if each.group == transform.group
            and (each.kind != "random-matrix" or each.inverse == transform.inverse)
            for stored in self._stored[f"{each.name}.{part}"]
        )
        return next((x for x in tied if self._tensors.shape(x) == shape), None)

    @cached_property
    def _stored(self) -> defaultdict[str, list[str]]:
        """The names of the folder's tensors, by their last two words."""
        found = defaultdict(list)
        for name in self._tensors:
            found[".".join(name.split(".")[-2:])].append(name)
        return found


def wrapped(
    layer: _Layer, before: Module | None, after: Module | None
) -> _Layer | TransformedLinear:
    if before is None and after is None:
        return layer
    return TransformedLinear(layer, before=before, after=after)


def _sylvester(size: int, device: torch.device) -> Tensor:
    """Return the Hadamard matrix that compressed-tensors builds for a power of two."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix
