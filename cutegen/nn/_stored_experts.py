"""Finding a layer's experts among the stored tensors, and checking that all of them are there."""

import re
from typing import NamedTuple

from cutegen._errors import CheckpointError
from cutegen.model.config import Section
from cutegen.nn._accounting import STACKS, refuse_unused
from cutegen.nn._tensors import Tensors

# The names of an expert's gate, up and down projections.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# Laguna stores its router's bias under the experts' name. The experts do not depend on it.
ROUTER_BIAS = ".e_score_correction_bias"
_COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_MEMBER = re.compile(r"(?P<expert>0|[1-9][0-9]*)\.(?P<projection>\w+)\..*")
_NUMBER_LAST = re.compile(r"(?P<projection>\w+)\.(?P<expert>0|[1-9][0-9]*)\..*")


class Numbered(NamedTuple):
    """Experts that are stored one by one, as `name.0.up_proj` or `name.up_proj.0` and so on."""

    gate: str | None
    up: str
    down: str
    total: int


def member(tensors: Tensors, name: str, expert: int, projection: str) -> str:
    """Return the name of one expert's projection. For Qwen3-VL, ModelOpt puts the number last."""
    if tensors.starting_with(number_last := f"{name}.{projection}.{expert}."):
        return number_last[:-1]
    return f"{name}.{expert}.{projection}"


def are_stacked(tensors: Tensors, name: str) -> bool:
    return any(f"{name}.{STACKS[0]}{part}" in tensors for part in ("", "_blocks", "_bias"))


def numbered(tensors: Tensors, name: str) -> Numbered:
    """Check the names of all experts, since one rank may read the values of only some."""
    stored = tensors.starting_with(f"{name}.")
    number_last = any(_NUMBER_LAST.fullmatch(x[len(name) + 1 :]) for x in stored)
    pattern = _NUMBER_LAST if number_last else _MEMBER
    members = {x: match for x in stored if (match := pattern.fullmatch(x[len(name) + 1 :]))}
    found = {(int(match["expert"]), match["projection"]) for match in members.values()}
    seen = {projection for _, projection in found}
    names = next((names for names in PROJECTIONS if names[1] in seen), None)
    if names is None:
        raise CheckpointError(
            f"{tensors.folder} has no experts {name} that cutegen reads: no tensor's name starts "
            f"with {name}.0.up_proj, {name}.0.w3 or {name}.gate_up_proj"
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


def check_stacks(tensors: Tensors, name: str, text: Section) -> bool:
    """Check the names of stacked experts, and return whether their gate and up rows alternate.

    They do in gpt-oss, whose stacks have biases. Other models put all gate rows first.
    """
    biases = [f"{name}.{stack}_bias" in tensors for stack in STACKS]
    like_gpt_oss = any(biases) or f"{name}.{STACKS[0]}_blocks" in tensors
    family = text.word("model_type", default="gpt_oss" if like_gpt_oss else "")
    if (is_gpt_oss := family.startswith("gpt_oss")) and not all(biases):
        raise CheckpointError(f"{tensors.folder}: {name} must have both of its biases")
    if like_gpt_oss and not is_gpt_oss:
        text.refuse("model_type", f"cutegen knows only gpt_oss's order of {name}.gate_up_proj")
    own = tuple(f"{name}.{stack}" for stack in STACKS)
    parts = tuple(stack + joint for stack in own for joint in "._")
    stored = tensors.starting_with(f"{name}.")
    used = (*own, name + ROUTER_BIAS)
    refuse_unused(tensors, (x for x in stored if x not in used and not x.startswith(parts)))
    return is_gpt_oss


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
