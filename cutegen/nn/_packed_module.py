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


class PackedModule(torch.nn.Module):
    """A module whose state has each packed weight's tensors under a prefix, and its other buffers.

    The tensors mean nothing apart, so a state loads whole or not at all.
    """

    _prefixes: ClassVar[tuple[str, ...]] = ("",)
    _others: ClassVar[tuple[str, ...]] = ("bias",)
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
        weights = [open_weight(under(state, prefix)) for prefix in cls._prefixes]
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

    def _as_marlin_layer(self, state: Mapping[str, Tensor]) -> "PackedModule | None":
        """Return the Marlin layer that a state holds, if it has this layer's sizes."""
        return None

    def _takes_marlin_state(self, state: Mapping[str, Tensor]) -> bool:
        """Become a Marlin layer if this one is W8A8 and the state has 8-bit weights for Marlin.

        Version 0.1.0 ran W8A8 checkpoints that way. Its states hold no activation scales, so they
        go on with 16-bit activations.
        """
        own = self._weight(self._prefixes[0])
        if not isinstance(own, RowMajorWeight) or own.scales is None:
            return False
        stored = open_weight(under(state, self._prefixes[0]))
        if not isinstance(stored, PackedWeight) or not stored._parts.text.startswith(
            ("fp8", "int8")
        ):
            return False
        if (other := self._as_marlin_layer(state)) is None or state.keys() - other.state_dict():
            return False
        buffers = {
            k: x if x is None else x.to(own.device, copy=True) for k, x in other._buffers.items()
        }
        if not isinstance(self, type(other)):
            self.__class__ = type(other)  # the parent module holds this object
        vars(self).update(
            _buffers=buffers, _outlines=other._outlines, _kinds={}, activation_dtype=None
        )
        return True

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
            if self._takes_marlin_state(given):
                return
            other = self.from_state_dict(given)
        except ArgumentError as error:
            error_msgs.append(f"{prefix}*: {error}")
            return
        fresh = other.state_dict()
        unexpected_keys += [prefix + name for name in given if name not in fresh]
        if local_metadata.get("assign_to_params_buffers"):
            self._buffers, self._outlines = other._buffers, other._outlines
            self._kinds = other._kinds
        elif outline(fresh) != outline(own):
            error_msgs.append(
                f"{prefix}* holds {other!r}, which is not packed just like {self!r}; "
                "pass assign=True to replace the layer's buffers instead of copying into them"
            )
        else:
            for name, buffer in self.named_buffers(remove_duplicate=False):
                buffer.copy_(fresh[name])
