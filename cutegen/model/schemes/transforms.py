"""The transforms of compressed-tensors that run with the model, as in QuIP and SpinQuant.

A transform of weights is already in the stored values, and needs nothing at run time.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from cutegen.model.config import Section
from cutegen.model.schemes.scheme import Rule, aimed

LINEAR_LOCATIONS = "input", "output"
ATTENTION_LOCATIONS = "q_attn", "k_cache"
_FOLDED = "weight_input", "weight_output"
_KINDS = "hadamard", "random-hadamard", "random-matrix"


@dataclass(frozen=True)
class Transform:
    """A block-diagonal matrix that multiplies the activations at one location of some modules."""

    group: str  # the config group, whose modules share one matrix of each size
    kind: str
    location: str
    inverse: bool
    permuted: bool  # whether a stored permutation reorders the matrix's rows and columns
    learned: bool
    block: int | None  # the matrix's size; None is the module's whole width
    targets: tuple[Rule, ...]
    ignore: tuple[Rule, ...]
    source: str = field(compare=False)  # the file and the key, for an error message

    @property
    def name(self) -> str:
        """The submodule under which a module stores the matrix."""
        return f"{self.group}_{self.location}"

    def matches(self, name: str, classes: Collection[str]) -> bool:
        found = (any(x.matches(name, classes) for x in y) for y in (self.targets, self.ignore))
        return tuple(found) == (True, False)


def read_section(section: Section) -> list[Transform]:
    """Return the run-time transforms of a quantization_config, in the order of its groups."""
    if not section.is_set("transform_config"):
        return []
    config, found = section.section("transform_config"), []
    config.allow_only("config_groups")
    for name, group in config.sections("config_groups").items():
        group.allow_only(
            "apply", "block_size", "head_dim", "precision", "randomize", "requires_grad", "type"
        )
        own = list(_of_group(name, group))
        _check_cancels(group, [x for x in own if x.location in ATTENTION_LOCATIONS])
        found += own
    return found


def _of_group(name: str, group: Section) -> Iterator[Transform]:
    for values in group.items("apply"):
        if not isinstance(values, dict):
            group.refuse("apply", "it must be a list of objects")
        place = Section(group.path, values, f"{group.trail}apply.")
        place.allow_only("ignore", "inverse", "location", "targets")
        location = place.word("location", among=(*_FOLDED, *LINEAR_LOCATIONS, *ATTENTION_LOCATIONS))
        if location in _FOLDED:
            continue
        group.require_agreement("head_dim", "block_size")
        kind = group.word("type", among=_KINDS)
        yield Transform(
            group=name,
            kind=kind,
            location=location,
            inverse=place.flag("inverse"),
            permuted=group.flag("randomize") and kind != "random-matrix",
            learned=group.flag("requires_grad"),
            block=group.count("head_dim", "block_size", default=0) or None,
            targets=_rules(place, "targets"),
            ignore=_rules(place, "ignore"),
            source=group.describe("apply"),
        )


def _rules(place: Section, key: str) -> tuple[Rule, ...]:
    value = place.values.get(key)
    targets = [value] if isinstance(value, str) else map(str, place.items(key))
    return tuple(aimed(Rule(None), place, key, targets))


def _check_cancels(group: Section, transforms: list[Transform]) -> None:
    """One orthogonal matrix on both Q and K, as in SpinQuant's R3, leaves Q K^T as it is."""
    queries, keys = (
        [(x.targets, x.ignore, x.inverse) for x in transforms if x.location == location]
        for location in ATTENTION_LOCATIONS
    )
    if queries != keys or any(x.learned or x.kind == "random-matrix" for x in transforms):
        group.refuse(
            "apply",
            "cutegen applies no transform inside attention, so q_attn and k_cache must have the "
            "same fixed Hadamard matrix, which cancels",
        )
