"""The base class of the layers, whose buffers are packed weights."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError
from cutegen.nn import _hf_saving
from cutegen.ops._checks import TYPES_16_BIT
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import AnyWeight, PackedWeight, Parts, open_weight, outline, under
from cutegen.quant.row_major import RowMajorWeight

_PARTS = Parts._fields[1:]


def is_w8a16(weight: AnyWeight) -> bool:
    """Whether a weight has 8 bits and is packed for Marlin, which keeps activations in 16.

    Version 0.1.0 stored W8A8 checkpoints so, and without their activations' scales.
    """
    return isinstance(weight, PackedWeight) and weight._parts.header.packing.code in ("fp8", "int8")


class PackedModule(torch.nn.Module):
    """A module whose state has each packed weight's tensors under a prefix, and its other buffers.

    The tensors mean nothing apart, so a state loads whole or not at all.
    """

    _prefixes: ClassVar[tuple[str, ...]] = ("",)
    _others: ClassVar[tuple[str, ...]] = ("bias",)
    _w8a8_options: ClassVar[tuple[str, ...]] = ()  # they are None with 16-bit activations
    _has_packed_state: ClassVar[bool] = True  # whether only cutegen can read the state
    # The class and the tensors' names of each weight that Marlin does not read, by its prefix.
    _kinds: dict[str, tuple[type, tuple[str, ...]]]

    def __init__(self) -> None:
        super().__init__()
        _hf_saving.guard(PackedModule)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 had only one such class, and did not record it.
        kinds = dict.fromkeys(self._prefixes, (BlockwiseWeight, ("codes", "scales")))
        super().__setstate__({"_kinds": kinds} | state)  # type: ignore[no-untyped-call]
        _hf_saving.guard(PackedModule)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **options: Any) -> Self:
        """Make a layer from the `state_dict()` of one, from this release or any earlier one.

        Args:
            state: The tensors. The layer uses the weights without a copy, on their own device.
            **options: The constructor's keyword options, which a state does not hold.

        Raises:
            ArgumentError: The state is incomplete, damaged or from a later release.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "int4")
            >>> state = cutegen.nn.MarlinLinear(weight).state_dict()
            >>> cutegen.nn.MarlinLinear.from_state_dict(state)
            MarlinLinear(in_features=256, out_features=64, bias=False, format=int4g128)
        """
        weights = [open_weight(state, prefix) for prefix in cls._prefixes]
        return cls._of(weights, {name: state.get(name) for name in cls._others}, options)

    @classmethod
    def _of(
        cls, weights: list[AnyWeight], others: dict[str, Tensor | None], options: dict[str, Any]
    ) -> Self:
        raise NotImplementedError

    def _hold(self, weights: list[AnyWeight], **others: Tensor | None) -> None:
        self._outlines: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._kinds = {}
        for prefix, weight in zip(self._prefixes, weights, strict=True):
            if isinstance(weight, PackedWeight):
                self._outlines[prefix] = weight._parts.text, weight.shape
                parts = dict(zip(_PARTS, weight._parts[1:], strict=True))
            else:
                parts = vars(weight)
                self._kinds[prefix] = type(weight), tuple(parts)
            others = {prefix + name: part for name, part in parts.items()} | others
        for name, tensor in others.items():
            held = None if tensor is None else tensor.detach().to(weights[0].device).contiguous()
            self.register_buffer(name, held)

    def _weight(self, prefix: str = "") -> Any:
        """Wrap the buffers as a packed weight. It is not cached, since a buffer may be replaced."""
        if prefix not in self._outlines:
            kind, names = self._kinds[prefix]
            return kind(*[getattr(self, prefix + name) for name in names])
        text, shape = self._outlines[prefix]
        return PackedWeight(Parts(text, *[getattr(self, prefix + x) for x in _PARTS]), shape=shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the buffers. The format fixes their dtypes, so a cast changes only 16-bit ones."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_legal = moved.dtype == tensor.dtype or {moved.dtype, tensor.dtype} <= {*TYPES_16_BIT}
            return moved if is_legal else tensor.to(moved.device)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for own in self._prefixes:
            destination[f"{prefix}{own}header"] = self._weight(own).state_dict()["header"]
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _sizes(self) -> tuple[int, ...]:
        """Return the sizes that the rest of a model depends on, whatever the weights' format."""
        raise NotImplementedError

    def _was_stored_as(self, other: "PackedModule") -> bool:
        """Whether this is a W8A8 layer, and `other` is what version 0.1.0 made of such a one."""
        own, stored = (layer._weight(self._prefixes[0]) for layer in (self, other))
        is_w8a8 = isinstance(own, RowMajorWeight) and own.scales is not None
        return is_w8a8 and is_w8a16(stored) and self._sizes() == other._sizes()

    def _adopt(self, other: "PackedModule") -> None:
        """Take another layer's buffers in the place of this one's."""
        self._buffers, self._outlines, self._kinds = other._buffers, other._outlines, other._kinds
        if is_w8a16(self._weight(self._prefixes[0])):
            vars(self).update(dict.fromkeys(self._w8a8_options))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own, given = self.state_dict(), under(state_dict, prefix)
        if not given:
            missing_keys += [prefix + name for name in own]
            return
        try:
            other = self.from_state_dict(given)
        except ArgumentError as error:
            error_msgs.append(f"{prefix}*: {error}")
            return
        fresh = other.state_dict()
        unexpected_keys += [prefix + name for name in given if name not in fresh]
        if local_metadata.get("assign_to_params_buffers"):
            self._adopt(other)
        elif self._was_stored_as(other):
            device = self._weight(self._prefixes[0]).device
            self._adopt(other._apply(lambda tensor: tensor.to(device, copy=True)))
        elif outline(fresh) != outline(own):
            error_msgs.append(
                f"{prefix}* holds {other!r}, which is not packed just like {self!r}; "
                "pass assign=True to replace the layer's buffers instead of copying into them"
            )
        else:
            for name, buffer in self.named_buffers(remove_duplicate=False):
                buffer.copy_(fresh[name])
