"""Rewrites the PTX of an sm100 or sm120 kernel so that it runs on Hopper, by calling the model.

Everything else stays as the compiler wrote it: the branches, the descriptors and the barriers.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from blackwell import ptx
from blackwell.calls import ONLY_ON_BLACKWELL, REGISTERS, Caller, Site, Typed, address_in, unless
from blackwell.ptx import Instruction, UnmodelledError, members

_COLUMN_BYTES = 128 * 4  # the lanes of a column of tensor memory lie side by side
_WAIT_LOADS = "tcgen05.wait::ld.sync.aligned"
_CODES = {("k32", "e4m3"): 0, ("k32", "e2m1"): 1, ("k64", "e2m1"): 2}  # Code in block_scaled.cuh
# These must never pass unseen. All else that Hopper lacks, ptxas refuses.
_MUST_BE_MODELLED = re.compile(
    rf"{ONLY_ON_BLACKWELL.pattern}|(^|async.)mbarrier\.(init|arrive|t\w+_wait)"
)


@dataclass(frozen=True)
class Rewritten:
    ptx: str  # the kernel has one more parameter: the address of a Launch
    sites: tuple[Site, ...]  # the model reports a site by its index; the first stands for none
    inline_forms: frozenset[str]  # the forms of Blackwell that were replaced without a call


def rewrite(text: str, model: str) -> Rewritten:
    """Return the kernel for sm_90a. `model` is the PTX of the model's functions."""
    module = ptx.parse(text)
    rewriter = _Rewriter(module.body)
    body = [rewriter.replace(index) for index in range(len(module.body))]
    comma = "" if module.declarations.endswith("(") else ","
    lines = [
        f".version {module.version}\n.target sm_90a\n.address_size 64",
        model,
        f"{module.declarations}{comma}\n.param .u64 model_launch\n{module.attributes}",
        *rewriter.prologue,
        *body,
    ]
    return Rewritten("\n".join(lines) + "\n", tuple(rewriter.sites), frozenset(rewriter.inline))


def _group(instruction: Instruction) -> int:
    return 2 if "cta_group::2" in instruction.opcode else 1


Rule = Callable[["_Rewriter", Instruction], str]
_RULES: list[tuple[re.Pattern[str], Rule]] = []


def _rule(pattern: str) -> Callable[[Rule], Rule]:
    """Register the method for the opcodes that the pattern matches in full."""

    def register(method: Rule) -> Rule:
        _RULES.append((re.compile(pattern), method))
        return method

    return register


class _Rewriter(Caller):
    def __init__(self, body: list[ptx.Statement]) -> None:
        super().__init__()
        self._body, self._index = body, 0
        self.inline: set[str] = set()
        self.prologue = [
            f"{REGISTERS} .reg .pred %model_late;",
            "ld.param.u64 %model_launch, [model_launch];",
            "ld.u32 %model_word, [%model_launch]; setp.ne.u32 %model_late, %model_word, 0;",
            self.call("model_enter", Instruction("", "entry", ())),
        ]
        self._late_loads: dict[int, list[str]] = defaultdict(list)  # by the index of their wait
        for index, each in enumerate(body):
            if isinstance(each, Instruction) and each.opcode.startswith("tcgen05.ld"):
                self._plan_late_load(index, each)

    def replace(self, index: int) -> str:
        self._index, statement = index, self._body[index]
        if isinstance(statement, str):
            return statement
        for pattern, method in _RULES:
            if pattern.fullmatch(statement.opcode):
                code, guard = method(self, statement), statement.guard[1:]
                return unless(f"!{guard}".removeprefix("!!"), code) if guard else code
        if _MUST_BE_MODELLED.search(statement.opcode):
            raise UnmodelledError(f"the model lacks {statement.opcode}")
        return str(statement)

    # Tensor memory

    @_rule(r"tcgen05\.alloc\..*")
    def _alloc(self, x: Instruction) -> str:
        return self.call("model_alloc", x, _group(x), address_in(x.operands[0]), x.operands[1])

    @_rule(r"tcgen05\.relinquish_alloc_permit\..*")
    def _relinquish(self, x: Instruction) -> str:
        return self.call("model_relinquish", x, _group(x))

    @_rule(r"tcgen05\.dealloc\..*")
    def _dealloc(self, x: Instruction) -> str:
        return self.call("model_dealloc", x, _group(x), *x.operands)

    def _plan_late_load(self, index: int, load: Instruction) -> None:
        """Make each wait that can follow the load fill its registers, and any copies of them."""
        cells, registers = f"%model_late_cells{index}", members(load.operands[0])
        self.prologue.append(f".reg .b64 {cells}; mov.b64 {cells}, 0;")
        for wait, passed in ptx.first_reached(self._body, index, _WAIT_LOADS).items():
            code, filled = [self._read_cells(registers, cells)], set(registers)
            for move in (each for each in passed if each.opcode.startswith("mov.")):
                if filled.intersection(members(move.operands[1])):
                    filled.update(members(move.operands[0]))
                    code.append(str(move))
            code.append(f"mov.b64 {cells}, 0;")
            is_done = f"setp.eq.u64 %model_flag, {cells}, 0;"
            self._late_loads[wait].append(is_done + unless("%model_flag", "\n".join(code)))

    @staticmethod
    def _read_cells(registers: list[str], cells: str) -> str:
        return "\n".join(
            f"ld.relaxed.gpu.global.b32 {register}, [{cells}+{i * _COLUMN_BYTES}];"
            for i, register in enumerate(registers)
        )

    @_rule(r"tcgen05\.ld\.sync\.aligned\.32x32b\.x\d+\.b32")
    def _load(self, x: Instruction) -> str:
        registers, address = members(x.operands[0]), address_in(x.operands[1])
        return "\n".join(
            [
                self.call("model_load", x, address, len(registers), result="%model_cells"),
                f"@%model_late mov.b64 %model_late_cells{self._index}, %model_cells;",
                *(f"mov.b32 {register}, 0xffffffff;" for register in registers),
                unless("%model_late", self._read_cells(registers, "%model_cells")),
            ]
        )

    @_rule(re.escape(_WAIT_LOADS))
    def _wait_loads(self, x: Instruction) -> str:
        loads = "\n".join(self._late_loads[self._index])
        return self.ask("model_wait_loads", x) + unless("!%model_flag", loads)

    @_rule(r"tcgen05\.st\.sync\.aligned\.32x32b\.x\d+\.b32")
    def _store(self, x: Instruction) -> str:
        address, registers = address_in(x.operands[0]), members(x.operands[1])
        call = self.call("model_store", x, address, len(registers), result="%model_cells")
        return call + "\n".join(
            f"st.relaxed.gpu.global.b32 [%model_cells+{i * _COLUMN_BYTES}], {register};"
            for i, register in enumerate(registers)
        )

    @_rule(r"tcgen05\.wait::st\.sync\.aligned")
    def _wait_stores(self, x: Instruction) -> str:
        return self.call("model_wait_stores", x)

    # MMAs

    @_rule(r"tcgen05\.mma\.cta_group::[12]\.kind::(f16|f8f6f4)")
    def _mma(self, x: Instruction) -> str:
        if len(x.operands) != 6 or not x.operands[4].startswith("{"):
            raise UnmodelledError(f"the model lacks the operands of {x}")
        accumulators, a, b, descriptor, disabled_lanes, accumulate = x.operands
        in_tensor_memory = a.startswith("[")
        code = ["mov.b32 %model_word, 0;"]
        code += [f"or.b32 %model_word, %model_word, {each};" for each in members(disabled_lanes)]
        if in_tensor_memory:
            code.append(f"{{ .reg .b32 %model_a; {address_in(a).into('%model_a')}")
            code.append("cvt.u64.u32 %model_cells, %model_a; }")
            a = "%model_cells"
        kind = _group(x), int(x.opcode.endswith("f8f6f4")), int(in_tensor_memory)
        operands = address_in(accumulators), Typed("b64", a), Typed("b64", b), descriptor
        flags = "%model_word", Typed("pred", accumulate)
        form = f"{x.opcode}, A in {'tensor' if in_tensor_memory else 'shared'} memory"
        return "\n".join([*code, self.call("model_mma", x, *kind, *operands, *flags, form=form)])

    @_rule(r"tcgen05\.commit\..*")
    def _commit(self, x: Instruction) -> str:
        barrier, mask = (*x.operands, "0")[:2]
        return self.call("model_commit", x, _group(x), address_in(barrier), Typed("b16", mask))

    @_rule(r"mma\.sync\.aligned\..*block_scale.*")
    def _block_scaled_mma(self, x: Instruction) -> str:
        shape = re.search(r"scale_vec::(\d)X\.m16n8(k\d+)\.row\.col\.f32\.(\w+)\.(\w+)", x.opcode)
        if not shape or not {(shape[2], shape[3]), (shape[2], shape[4])} <= set(_CODES):
            raise UnmodelledError(f"the model lacks {x.opcode}")
        d, a, b, c, a_scales, a_selectors, b_scales, b_selectors = map(members, x.operands)
        code = ["{ .reg .b32 %model_selector; mov.b32 %model_word, 0;"]
        for selector in (*a_selectors, *b_selectors):
            code.append(Typed("b16", selector).into("%model_selector"))
            code.append("or.b32 %model_word, %model_word, %model_selector;")
        kind = _CODES[shape[2], shape[3]], _CODES[shape[2], shape[4]], shape[1]
        operands = *a, *b, *c, *a_scales, *b_scales, "%model_word"
        result = f"{{{', '.join(d)}}}"
        call = self.call("model_block_scaled_mma", x, *kind, *operands, result=result)
        return "\n".join([*code, "}", call])

    @_rule(r"ldmatrix\.sync\.aligned\.m8n16\.x\d\.shared\.b8x16\.b4x16_p64")
    def _unpacking_ldmatrix(self, x: Instruction) -> str:
        plain = x.unguarded.replace("m8n16", "m8n8").replace("b8x16.b4x16_p64", "b16")
        registers = members(x.operands[0])
        return plain + "".join(self.call("model_unpack", x, r, result=r) for r in registers)

    # Barriers and TMA

    @_rule(r"mbarrier\.init\.shared(::cta)?\.b64")
    def _init(self, x: Instruction) -> str:
        return self.call("model_init", x, address_in(x.operands[0]), x.operands[1]) + x.unguarded

    @_rule(r"mbarrier\.arrive(\.(expect_tx|release|relaxed|cta|cluster))*\.shared(::\w+)?\.b64")
    def _arrive(self, x: Instruction) -> str:
        count = x.operands[2] if len(x.operands) > 2 and "expect_tx" not in x.opcode else 1
        return self.call("model_arrive", x, address_in(x.operands[1]), count) + x.unguarded

    @_rule(r"cp\.async\.mbarrier\.arrive\.noinc\.shared(::cta)?\.b64")
    def _arrive_after_copies(self, x: Instruction) -> str:
        return self.call("model_arrive", x, address_in(x.operands[0]), 1) + x.unguarded

    @_rule(r"mbarrier\.(try|test)_wait\.parity(\.(acquire|cta|cluster))*\.shared(::cta)?\.b64")
    def _wait(self, x: Instruction) -> str:
        passed, barrier, parity = x.operands[:3]
        call = self.call("model_try_wait", x, address_in(barrier), parity, result="%model_word")
        return f"{call} setp.ne.u32 {passed}, %model_word, 0;"

    @_rule(r"bar(rier)?(\.cta)?\.(sync|arrive)(\.aligned)?")
    def _named_barrier(self, x: Instruction) -> str:
        name, threads = (*x.operands, "0")[:2]
        return self.call("model_named_barrier", x, name, threads, int("sync" in x.opcode))

    @_rule(
        r"cp\.async\.bulk\.tensor\.\dd(\.cta_group::2)?\.shared::(cluster|cta)\.global(\.tile)?"
        r"\.mbarrier::complete_tx::bytes(\.L2::cache_hint)?"
    )
    def _tensor_load(self, x: Instruction) -> str:
        target, box, barrier = x.operands[:3]
        tensor_map, *coordinates = members(box)
        places = address_in(target), Typed("b64", tensor_map), address_in(barrier)
        padded = (*coordinates, 0, 0, 0, 0)[:5]
        call = self.ask("model_tensor_load", x, _group(x), *places, *padded)
        return call if _group(x) == 2 else f"{call} @!%model_flag {x.unguarded}"

    @_rule(
        r"cp\.async\.bulk\.shared::(cluster|cta)\.global\.mbarrier::complete_tx::bytes"
        r"(\.L2::cache_hint)?"
    )
    def _bulk_load(self, x: Instruction) -> str:
        target, source, count, barrier = x.operands[:4]
        arguments = address_in(target), Typed("b64", source), count, address_in(barrier)
        return f"{self.ask('model_bulk_load', x, *arguments)} @!%model_flag {x.unguarded}"

    @_rule(r"bar(rier)?(\.cta)?\.red\..*")
    def _reducing_barrier(self, x: Instruction) -> str:
        """Hopper's own barrier reduces, once the model's has shown that no thread is missing."""
        name, threads = (*x.operands[1:-1], "0")[:2]
        return self.call("model_named_barrier", x, name, threads, 1) + x.unguarded

    @_rule(r"ld\.(global\.)?(acquire|relaxed|volatile)\..*")
    def _poll(self, x: Instruction) -> str:
        return self.call("model_poll", x) + x.unguarded

    @_rule(r"ret|exit")
    def _exit(self, x: Instruction) -> str:
        return self.call("model_exit", x) + x.unguarded

    # Instructions that need no call

    @_rule(r"tcgen05\.fence::(before|after)_thread_sync|setmaxnreg\..*")
    def _drop(self, x: Instruction) -> str:
        """The model orders more than these fences do, and its calls need the launch's registers."""
        return ""

    @_rule(r"(add|mul|fma)(\.\w+)*\.f32x2")
    def _paired_arithmetic(self, x: Instruction) -> str:
        self.inline.add(x.opcode)
        result, *inputs = x.operands
        code = [".reg .b32 %model_low<4>, %model_high<4>;"]
        code += [f"mov.b64 {{%model_low{i}, %model_high{i}}}, {v};" for i, v in enumerate(inputs)]
        for half in ("%model_low", "%model_high"):
            halves = ", ".join(f"{half}{i}" for i in range(len(inputs)))
            code.append(f"{x.opcode.removesuffix('x2')} {half}3, {halves};")
        return f"{{ {' '.join(code)} mov.b64 {result}, {{%model_low3, %model_high3}}; }}"
