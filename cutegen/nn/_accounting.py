"""Every stored tensor is used, or is known to be harmless, or is refused by name."""

import math
import re
from collections.abc import Iterable

from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen.nn._tensors import Tensors

# These say how activations and the KV cache may be rounded, and cancel in exact arithmetic.
# A W8A8 layer reads its static input scale. Other values stay in 16 bits, or get dynamic scales.
_INPUT_SCALE = re.compile(r"(.*)[._](input_scale(_ub)?|activation_scale|qscale_act)")
_OTHER_ROUNDING = re.compile(
    r".*\.(input_global_scale|(input|output|q|k|v)_zero_point|(output|q|k|v|kv|prob)_scale"
    r"|k_proj\.k_bias|v_proj\.v_bias|(input|output|k_bmm|v_bmm)_quantizer\._amax)"
)
# AWQ and ModelOpt scale activations by these as the model runs, which only ones leave unchanged.
ACTIVATION_MODULES = "act", "act_fn", "activation_fn", "gelu_impl"
_SMOOTHING = re.compile(rf".*\.(({'|'.join(ACTIVATION_MODULES)})\.scales|pre_quant_scale)")
STACKS = "gate_up_proj", "down_proj"
_FUSED_PROJECTIONS = 4  # the most that share a layer, each with an input scale of its own


def refuse_unused(tensors: Tensors, names: Iterable[str]) -> None:
    """Raise unless each of these tensors, which nothing reads, is known to be harmless."""
    unknown = [name for name in names if not _is_harmless(tensors, name)]
    if unknown:
        more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
        raise CheckpointError(
            f"{tensors.folder} stores {', '.join(unknown[:3])}{more}, which cutegen would not use; "
            "the results could be wrong without that"
        )


def _is_harmless(tensors: Tensors, name: str) -> bool:
    if _INPUT_SCALE.fullmatch(name):
        # A value for each input channel would be a smoothing factor, which does not cancel.
        stack = _INPUT_SCALE.sub(r"\1", name)
        experts = tensors.shape(stack)[:-2] if stack in tensors else []
        return (
            math.prod(tensors.shape(name)) <= _FUSED_PROJECTIONS or tensors.shape(name) == experts
        )
    if _SMOOTHING.fullmatch(name):
        return bool((tensors[name].float() == 1).all())
    return _OTHER_ROUNDING.fullmatch(name) is not None


class LayerTensors:
    """The tensors under one layer's name, with a record of which have been read.

    A part such as "qweight" is `name.qweight`. Stacks of experts are parameters and not modules, so
    their parts are joined as in `name_blocks`, and the weight is `name` itself. A stack that is
    stored as [E, K, N] is read as [E, N, K], and so are its scales.
    """

    def __init__(self, tensors: Tensors, name: str) -> None:
        self.name, self.where = name, f"{tensors.folder}: {name}"
        self.is_stack = name in tensors or f"{name}_blocks" in tensors
        self._tensors, self._prefix = tensors, name + ("_" if self.is_stack else ".")
        self._read: set[str] = set()

    def is_quantized(self) -> bool:
        signs = ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_blocks"
        if any(self.name + sign in self._tensors for sign in signs):
            return True
        return self._tensors.holds_codes(self.full_name("weight"))

    def get(self, part: str) -> Tensor | None:
        return self.need(part) if self.full_name(part) in self._tensors else None

    def need(self, *parts: str) -> Tensor:
        """Read the first of these parts that is stored. A second one then counts as unused."""
        names = [self.full_name(part) for part in parts]
        name = next((name for name in names if name in self._tensors), names[0])
        self._read.add(name)
        tensor = self._tensors[name]
        return tensor.mT if tensor.ndim == 3 and self.is_inputs_first() else tensor

    def is_inputs_first(self) -> bool:
        """Whether this is a stack of shape [E, K, N].

        One stack's shape cannot show that, but a layer's two do. As [E, 2 * I, H] and [E, H, I],
        their rows multiply to 2 * I * H, and their columns to I * H or, if packed, less.
        """
        if self.name not in self._tensors:
            return False
        stacks = (self.name[: self.name.rfind(".") + 1] + stack for stack in STACKS)
        shapes = [self._tensors.shape(x) for x in stacks if x in self._tensors]
        if [len(shape) for shape in shapes] != [3, 3]:
            return True
        return shapes[0][1] * shapes[1][1] < shapes[0][2] * shapes[1][2]

    def count_as_read(self, names: Iterable[str]) -> None:
        self._read.update(names)

    def refuse_unread(self) -> None:
        refuse_unused(self._tensors, (name for name in self.names() if name not in self._read))

    def names(self) -> list[str]:
        names = self._tensors.starting_with(f"{self.name}.")
        if self.is_stack:
            names += self._tensors.starting_with(self._prefix)
        return [self.name, *names] if self.name in self._tensors else names

    def full_name(self, part: str) -> str:
        return self.name if self.is_stack and part == "weight" else self._prefix + part
