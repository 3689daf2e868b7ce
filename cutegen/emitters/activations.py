"""The experts' activations, which the Marlin and grouped GEMMs take from moe/activations.cuh."""

import re

from cutegen.core.arguments import Argument
from cutegen.core.expr import Functor
from cutegen.core.spec import require

Activation = str | Functor  # a built-in one's name, or the caller's own

# "swiglu10" stands for a SwiGLU with any limit, which the name's number gives.
ACTIVATIONS = ("silu", "gelu", "swigluoai", "relu2", "gelu_tanh", "situ", "swiglu10")
KNOWN = (
    f"one of {', '.join(ACTIVATIONS)}, or swiglu or swiglustep with any limit, such as swiglu7.5"
)
_WITHOUT_GATE = (None, "silu", "gelu", "relu2", "gelu_tanh")
_LIMITED = re.compile(r"swiglu(?:step)?((?:[1-9][0-9]{0,3}|0(?=\.))(?:\.[0-9]{0,2}[1-9])?)")
_LIMITED_WORD = re.compile(r"swiglu(?:step)?[0-9]+(?:p[0-9]+)?")


def limit_of(activation: str) -> float | None:
    """Return the limit of a clamped SwiGLU, or None for any other name."""
    found = _LIMITED.fullmatch(activation)
    return float(found[1]) if found else None


def clamps_result(activation: str) -> bool:
    """Whether a clamped SwiGLU limits `silu(gate)`, as Step-3.5's does, instead of `gate`."""
    return activation.startswith("swiglustep")


def with_limit(limit: float, stem: str = "swiglu") -> str | None:
    """Return the name of the SwiGLU with this limit, or None if no name has so many digits."""
    name = f"{stem}{limit:.7g}"
    return name if limit_of(name) == limit else None


def is_known(activation: object) -> bool:
    return activation in ACTIVATIONS or (isinstance(activation, str) and bool(limit_of(activation)))


def exists(activation: Activation | None, gated: bool) -> bool:
    """Whether an activation can be gated or ungated as asked. None stands for no activation."""
    return gated or isinstance(activation, Functor) or activation in _WITHOUT_GATE


def forms(pattern: str = "") -> list[tuple[str, bool]]:
    """Return every legal pair of an activation and whether it is gated.

    Of the endless limits, this adds those that a pattern for kernel names spells out.
    """
    spelled = [re.sub(r"(?<=[0-9])p", ".", word) for word in _LIMITED_WORD.findall(pattern)]
    names = dict.fromkeys([*ACTIVATIONS, *filter(is_known, spelled)])
    return [(name, gated) for name in names for gated in (False, True) if exists(name, gated)]


def require_form(activation: Activation | None, gated: bool) -> None:
    if isinstance(activation, Functor):
        return
    is_legal = is_known(activation) or (activation is None and not gated)
    require(is_legal, f"activation is {activation}; it must be {KNOWN}")
    require(exists(activation, gated), f"{activation} needs a gate")


def functor(activation: str) -> str:
    """Return the activation's C++ type."""
    if limit := limit_of(activation):
        kind = "SwigluStep" if clamps_result(activation) else "ClampedSwiglu"
        return f"{kind}<{round(1000 * limit)}>"
    return activation.title().replace("_", "")


class Activated:
    """What the templates need of a spec that has an `activation` field."""

    activation: Activation | None

    @property
    def functor(self) -> str:
        """The C++ type of a built-in activation."""
        return functor(str(self.activation or ""))

    @property
    def traced_activation(self) -> Functor | None:
        return self.activation if isinstance(self.activation, Functor) else None

    def _activation_arguments(self) -> tuple[Argument, ...]:
        return self.traced_activation.arguments if self.traced_activation else ()


def name_words(activation: Activation | None, gated: bool) -> list[str]:
    if not activation:
        return []
    word = str(activation).replace("_", "").replace(".", "p")
    return [f"gated{word}" if gated else word]
