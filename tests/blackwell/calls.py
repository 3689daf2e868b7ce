"""The PTX of a call of one of the model's functions, and the sites that tell the calls apart."""

import re
from dataclasses import dataclass
from pathlib import Path

from blackwell import ptx
from blackwell.ptx import Instruction, members

ONLY_ON_BLACKWELL = re.compile(r"tcgen05|cta_group|block_scale|f32x2|b4x16|clusterlaunchcontrol")
# The launch, a result of 64 bits, a result of 32 bits, and an answer.
REGISTERS = ".reg .b64 %model_launch, %model_cells; .reg .b32 %model_word; .reg .pred %model_flag;"


@dataclass(frozen=True)
class Site:
    """An instruction of the source. Unrolling may have put several copies of it in the PTX."""

    form: str  # the opcode, and for tcgen05.mma where A is
    origin: tuple[ptx.Position, ...] = ()  # up to the kernel's own file; empty without line info

    @property
    def is_blackwell_only(self) -> bool:
        return bool(ONLY_ON_BLACKWELL.search(self.form))

    @property
    def is_wait_or_commit(self) -> bool:
        return bool(re.match(r"mbarrier\.t\w+_wait|tcgen05\.(wait|commit)", self.form))

    def __str__(self) -> str:
        lines = " in ".join(f"{Path(file).name}:{line}" for file, line, _ in self.origin)
        return f"{self.form} at {lines}" if lines else self.form


@dataclass(frozen=True)
class Typed:
    """An argument that is not a 32-bit register or a constant."""

    type: str  # b64, b16, pred, or address for a 32-bit one in brackets
    operand: str

    def into(self, register: str) -> str:
        if self.type == "address":
            base, _, offset = members(self.operand)[0].partition("+")
            move = "cvt.u32.u64" if base.startswith("%rd") else "mov.u32"
            return f"{move} {register}, {base}; add.u32 {register}, {register}, {offset or 0};"
        if self.type == "pred" and not self.operand.isdigit():
            return f"selp.u32 {register}, 1, 0, {self.operand};"
        if self.type == "b16" and not self.operand.isdigit():
            return f"cvt.u32.u16 {register}, {self.operand};"
        if self.type == "b64":
            base, _, offset = members(self.operand)[0].partition("+")
            return f"mov.b64 {register}, {base}; add.u64 {register}, {register}, {offset or 0};"
        return f"mov.b32 {register}, {self.operand};"


def address_in(operand: str) -> Typed:
    return Typed("address", operand)


def unless(predicate: str, code: str) -> str:
    """Return code that is skipped if the predicate, such as `%p1` or `!%p1`, holds."""
    return f"{{ @{predicate} bra model_skip; {{ {code} }} model_skip: }}"


class Caller:
    """Writes calls, and numbers the sites of the instructions that they stand for."""

    def __init__(self) -> None:
        self.sites = [Site("")]

    def call(
        self,
        name: str,
        instruction: Instruction,
        *arguments: str | int | Typed,
        result: str = "",
        form: str = "",
    ) -> str:
        """Return a call of the model's function. `result` is a register, or four in braces."""
        origin = instruction.origin
        kernel_frames = [i for i, (file, *_) in enumerate(origin) if file == origin[-1][0]]
        site = Site(form or instruction.opcode, origin[: min(kernel_frames, default=0) + 1])
        if site not in self.sites:
            self.sites.append(site)
        code, names = [], []
        for i, each in enumerate(
            (Typed("b64", "%model_launch"), self.sites.index(site), *arguments)
        ):
            typed = each if isinstance(each, Typed) else Typed("b32", str(each))
            bits = "b64" if typed.type == "b64" else "b32"
            names.append(name_i := f"model_parameter{i}")
            code.append(f".reg .{bits} %model_argument{i}; {typed.into(f'%model_argument{i}')}")
            code.append(f".param .{bits} {name_i}; st.param.{bits} [{name_i}], %model_argument{i};")
        call = f"{name}, ({', '.join(names)});"
        if result.startswith("{"):
            code.append(f".param .align 16 .b8 model_result[16]; call (model_result), {call}")
            code.append(f"ld.param.v4.b32 {result}, [model_result];")
        elif result:
            bits = "b64" if result == "%model_cells" else "b32"
            code.append(f".param .{bits} model_result; call (model_result), {call}")
            code.append(f"ld.param.{bits} {result}, [model_result];")
        else:
            code.append(f"call {call}")
        return "{\n" + "\n".join(code) + "\n}"

    def ask(self, name: str, instruction: Instruction, *arguments: str | int | Typed) -> str:
        """Return a call whose answer goes to %model_flag."""
        call = self.call(name, instruction, *arguments, result="%model_word")
        return f"{call} setp.ne.u32 %model_flag, %model_word, 0;"
