"""Finding a layer's experts among the stored tensors, and checking that all of them are there."""

import re
from typing import NamedTuple

from cutegen._errors import CheckpointError
from cutegen.model.config import Section
from cutegen.nn._accounting import refuse_unused
from cutegen.nn._tensors import Tensors

# The names of an expert's gate, up and down projections.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
STACKS = "gate_up_proj", "down_proj"
# Laguna stores its router's bias under the experts' name. The experts do not depend on it.
ROUTER_BIAS = ".e_score_correction_bias"
_COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_MEMBER = re.compile(r"(?P<expert>0|[1-9][0-9]*)\.(?P<projection>\w+)\..*")


class Numbered(NamedTuple):
    """Experts that are stored one by one, as `name.0.up_proj` and so on."""

    gate: str | None
    up: str
    down: str
    total: int


def numbered(tensors: Tensors, name: str) -> Numbered:
    """Check the names of all experts, since one rank may read the values of only some."""
    stored = tensors.starting_with(f"{name}.")
    members = {x: match for x in stored if (match := _MEMBER.fullmatch(x[len(name) + 1 :]))}
    found = {(int(match["expert"]), match["projection"]) for match in members.values()}
    seen = {projection for _, projection in found}
    names = next((names for names in PROJECTIONS if names[1] in seen), None)
    if names is None:
        raise CheckpointError(
            f"{tensors.folder} has no experts {name} that cutegen reads: no tensor's name starts "
            f"with {name}.0.up_proj, {name}.0.w3 or {name}.gate_up_proj_bias"
        )
    used = {x for x, match in members.items() if match["projection"] in names}
    used.add(name + ROUTER_BIAS)
    refuse_unused(tensors, (x for x in stored if x not in used))
    gate, up, down = names
    total = 1 + max(expert for expert, projection in found if projection in names)
    for expert in range(total):
        for projection in names if gate in seen else (up, down):
            if (expert, projection) not in found:
                raise CheckpointError(
                    f"{tensors.folder} has experts up to {name}.{total - 1}, but no "
                    f"{name}.{expert}.{projection}"
                )
    return Numbered(gate if gate in seen else None, up, down, total)


def check_stacks(tensors: Tensors, name: str, text: Section) -> None:
    """Check that stacked experts are gpt-oss's, whose gate and up rows alternate."""
    if not text.word("model_type", default="gpt_oss").startswith("gpt_oss"):
        text.refuse("model_type", f"cutegen knows only gpt_oss's order of {name}.gate_up_proj")
    own = tuple(f"{name}.{stack}" for stack in STACKS)
    parts = tuple(stack + joint for stack in own for joint in "._")
    stored = tensors.starting_with(f"{name}.")
    refuse_unused(tensors, (x for x in stored if x not in own and not x.startswith(parts)))


def check_count(text: Section, name: str, stored: int) -> None:
    """Compare with the config's number of experts, which may be a list with one for each layer."""
    for key in _COUNTS:
        if isinstance(value := text.values.get(key), list):
            allowed = value
        else:
            allowed = [text.count(key, default=0, least=0) or stored]
        if stored not in allowed:
            text.refuse(key, f"the folder stores {stored} experts as {name}")


def check_ungated(text: Section, name: str) -> None:
    """Refuse experts without gates if the config says SiLU, which always means SwiGLU."""
    for key in ("mlp_hidden_act", "hidden_act", "hidden_activation"):
        if text.has(key):
            if text.word(key) in ("silu", "swish"):
                text.refuse(key, f"that needs gates, but {name} has no gate_proj or w1")
            return
