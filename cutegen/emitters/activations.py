"""The experts' activations, which the Marlin and grouped GEMMs take from moe/activations.cuh."""

from cutegen.core.spec import require

ACTIVATIONS = ("silu", "gelu", "swigluoai", "relu2")
_GATED_ONLY = ("swigluoai",)


def exists(activation: str | None, gated: bool) -> bool:
    """Whether an activation can be gated or ungated as asked. None stands for no activation."""
    return gated or activation not in _GATED_ONLY


def forms() -> list[tuple[str, bool]]:
    """Return every legal pair of an activation and whether it is gated."""
    return [(name, gated) for name in ACTIVATIONS for gated in (False, True) if exists(name, gated)]


def require_form(activation: str | None, gated: bool) -> None:
    require(exists(activation, gated), f"{activation} needs a gate")


def name_words(activation: str | None, gated: bool) -> list[str]:
    if not activation:
        return []
    return [f"gated{activation}" if gated else activation]
