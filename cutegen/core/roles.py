"""Which warps do what, and with how many registers."""

from dataclasses import dataclass

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARP_THREADS, WARPGROUP_WARPS

# An SM has four schedulers, each with this many registers per lane for the warps that it runs.
_REGISTERS_PER_LANE = 512


@dataclass(frozen=True)
class Role:
    name: str
    warps: int
    duty: str
    registers: int | None = None  # per thread after setmaxnreg; None keeps the launch's share


@dataclass(frozen=True)
class Roles:
    """A CTA's roles, in the order of their warps."""

    members: tuple[Role, ...]
    resident_ctas: int = 1  # the CTAs that share an SM's registers

    def __post_init__(self) -> None:
        budgets = [role.registers for role in self.members for _ in range(role.warps)]
        if not any(budgets):
            return
        groups = [budgets[i : i + WARPGROUP_WARPS] for i in range(0, self.warps, WARPGROUP_WARPS)]
        if any(group != [group[0]] * WARPGROUP_WARPS or not group[0] for group in groups):
            raise ArgumentError(f"registers are set per warpgroup, but the warps ask for {budgets}")
        wanted = [group[0] or 0 for group in groups]
        if sum(wanted) > self.launch_registers * len(groups):
            raise ArgumentError(
                f"the warpgroups ask for {' + '.join(map(str, wanted))} = {sum(wanted)} registers, "
                f"but the launch gives them {len(groups)} x {self.launch_registers}"
            )

    @property
    def warps(self) -> int:
        return sum(role.warps for role in self.members)

    @property
    def launch_registers(self) -> int:
        """The most registers that each thread can start with."""
        per_scheduler = ceil_div(self.warps, WARPGROUP_WARPS) * self.resident_ctas
        return min(_REGISTERS_PER_LANE // per_scheduler // 8 * 8, 255)

    @property
    def threads(self) -> int:
        return self.warps * WARP_THREADS

    def first_warp(self, role: Role) -> int:
        return sum(before.warps for before in self.members[: self.members.index(role)])

    def __getitem__(self, name: str) -> Role:
        return {role.name: role for role in self.members}[name]

    def describe(self) -> list[str]:
        lines = []
        for role in self.members:
            first = self.first_warp(role)
            warps = f"{first}-{first + role.warps - 1}" if role.warps > 1 else str(first)
            registers = f" ({role.registers} registers)" if role.registers else ""
            lines.append(f"{warps:>6}  {role.name:<13} {role.duty}{registers}")
        return lines
