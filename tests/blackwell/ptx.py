"""PTX as a list of statements, with as much parsing as rewriting needs."""

import re
from dataclasses import dataclass

_STATEMENT = re.compile(
    r"""\s*(?:
        \.loc\s+(?P<location>[^\n]*)
      | (?P<other> [{}] | [\w$]+\s*:(?!:) | \.[^;]*; )
      | (?:(?P<guard>@!?[%\w$]+)\s+)? (?P<opcode>[\w.:]+) (?P<operands>[^;]*);
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\((?P<parameters>[^)]*)\)[^{]*\{")

Position = tuple[str, int, int]  # a file, a line and a column


class UnmodelledError(Exception):
    """A kernel uses an instruction or a descriptor value that the model cannot vouch for."""


@dataclass(frozen=True, eq=False)
class Instruction:
    guard: str  # such as "@!%p1", or empty
    opcode: str
    operands: tuple[str, ...]
    origin: tuple[Position, ...] = ()  # the source line, then each call that it was inlined into

    @property
    def unguarded(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)};"

    def __str__(self) -> str:
        return f"{self.guard} {self.unguarded}".lstrip()


Statement = Instruction | str  # a string is a brace, a label or a declaration


@dataclass(frozen=True)
class Module:
    """A module with one kernel, without its comments, its target and its debug information."""

    version: str
    declarations: str  # all that precedes the end of the kernel's parameter list
    attributes: str  # from there to the kernel's opening brace
    body: list[Statement]


def parse(text: str) -> Module:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text))
    text = re.sub(r"//[^\n]*|\.file\s[^\n]*", "", text)
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise UnmodelledError(f"the PTX has {len(entries)} kernels; the model takes one")
    (entry,) = entries
    start, split = text.index(".address_size 64") + len(".address_size 64"), entry.end("parameters")
    if re.search(r"\.func[^;]*\{", text[start:]):
        raise UnmodelledError("the PTX has a device function; the model needs all of them inlined")
    return Module(
        version=re.findall(r"\.version\s+(\S+)", text)[0],
        declarations=text[start:split].rstrip(),
        attributes=text[split : entry.end()],
        body=_body(text, entry.end(), files),
    )


def _body(text: str, at: int, files: dict[str, str]) -> list[Statement]:
    statements: list[Statement] = []
    origins: dict[Position, tuple[Position, ...]] = {}  # the latest one of each position
    origin: tuple[Position, ...] = ()
    depth = 1
    while depth:
        found = _STATEMENT.match(text, at)
        if found is None:
            raise UnmodelledError(f"cannot parse the PTX at {text[at : at + 60]!r}")
        at = found.end()
        if found["location"]:
            numbers = re.findall(r"(?:^|inlined_at\s+)(\d+)\s+(\d+)\s+(\d+)", found["location"])
            own, *caller = [(files[file], int(line), int(col)) for file, line, col in numbers]
            origins[own] = origin = (own, *(origins.get(caller[0], caller) if caller else ()))
        elif found["other"]:
            depth += {"{": 1, "}": -1}.get(found["other"], 0)
            statements.append(found["other"])
        else:
            operands = tuple(each.strip() for each in _OPERAND.findall(found["operands"]))
            statements.append(Instruction(found["guard"] or "", found["opcode"], operands, origin))
    return statements


def members(operand: str) -> list[str]:
    """Return the registers and constants of an operand such as `{a, b}` or `[map, {x, y}]`."""
    return re.findall(r"[^\s,{}\[\]]+", operand)


def first_reached(body: list[Statement], start: int, opcode: str) -> dict[int, list[Instruction]]:
    """Follow every path from `body[start]` to its first instruction with this opcode.

    Returns the index of each such instruction, with the instructions on the shortest way there.
    """
    labels = {x.rstrip(": "): i for i, x in enumerate(body) if isinstance(x, str) and "$L" in x}
    reached: dict[int, list[Instruction]] = {}
    paths: list[tuple[int, list[Instruction]]] = [(start + 1, [])]
    visited = {start}
    for index, passed in paths:  # the list grows at each branch
        while index < len(body) and index not in visited:
            visited.add(index)
            if isinstance(each := body[index], Instruction):
                if each.opcode == opcode:
                    reached[index] = passed
                    break
                # Inline PTX has labels of its own, whose branches stay inside its braces.
                if each.opcode.startswith("bra") and each.operands[0] in labels:
                    paths.append((labels[each.operands[0]], passed.copy()))
                    if not each.guard:
                        break
                passed.append(each)
            index += 1
    return reached
