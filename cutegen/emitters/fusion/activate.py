"""The kernel that applies an MLP's activation and quantizes its result."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import require
from cutegen.core.tensors import TensorInfo
from cutegen.emitters import activations
from cutegen.emitters.fusion import rows
from cutegen.emitters.fusion.rows import RUN, WORKER_WARPS, WORKERS


@dataclass(frozen=True, kw_only=True)
class ActivateSpec(rows.RowSpec, activations.Activated):
    op = "activate_quantize"
    template = "fusion/activate.cu.j2"

    activation: str
    gated: bool
    runs: int  # of each worker

    @cached_property
    def roles(self) -> Roles:
        duty = f"a thread has up to {self.runs * RUN} columns"
        return Roles((Role("worker", WORKER_WARPS, duty),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        order = "gate and up alternate by 128 columns" if self.blockwise else "gate, and then up"
        return (
            Strided("x", self.dtype, 1, f"[tokens]: {order}" if self.gated else "[tokens]"),
            *self._output_arguments(),
            Int32("columns", "the intermediate size, a multiple of 8"),
        )

    def _validate(self) -> None:
        super()._validate()
        self._require_among(runs=(1,) if self.blockwise else rows.RUN_COUNTS)
        require(self.is_quantized, "out is None; a 16-bit result comes from the GEMM's epilogue")
        activations.require_form(self.activation, self.gated)

    def _name_words(self) -> list[str]:
        width = [] if self.blockwise else [f"{self.runs * WORKERS * RUN}columns"]
        return [
            *super()._name_words(),
            *activations.name_words(self.activation, self.gated),
            *width,
        ]


def specs(
    arch: str, dtype: DataType, form: rows.Form, activation: str, gated: bool, columns: int
) -> list[ActivateSpec]:
    """Return the kernels that can take so many intermediate columns, best first."""
    fields = {"arch": arch, "dtype": dtype, "activation": activation, "gated": gated}
    counts = [1] if form.blockwise else rows.run_counts(columns)
    return [ActivateSpec(**fields, **form._asdict(), runs=runs) for runs in counts]


def launch(planner: Planner, x: TensorInfo, result: rows.Result, activation: str) -> None:
    tokens, columns = result.values.shape
    gated = x.shape[1] > columns
    found = specs(planner.machine.arch.name, x.dtype, result.form, activation, gated, columns)
    token_ctas = ceil_div(columns, WORKERS * RUN) if result.blockwise else 1
    planner.launch(
        planner.first_of(*found, ctas=tokens * token_ctas),
        {"x": x.leading(1), "columns": columns, **result.arguments()},
    )
