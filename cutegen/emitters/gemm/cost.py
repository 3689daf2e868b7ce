"""The part of the cost model that the two wgmma schedules share.

Three things can bound a launch: its busiest SM, the traffic from L2 to all SMs, and the traffic
from memory. They overlap imperfectly, and a fixed time for starting and finishing comes on top.
"""

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, together
from cutegen.core.dtypes import byte_size
from cutegen.emitters.gemm.configs import WgmmaCosts
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.gemm.spec import GemmSpec


def scored(
    spec: GemmSpec,
    launch: dict[str, int],
    problem: GemmProblem,
    costs: WgmmaCosts,
    *,
    start_us: float,
    sm_us: float,
    weight_reads: int,
    memory_slowdown: float = 1,
) -> Choice:
    """Score a launch whose busiest SM takes `sm_us`, and which reads B `weight_reads` times."""
    m, n, k = problem.m, problem.n, problem.k
    out_bytes = m * n * byte_size(spec.out) * (2 if spec.accumulate else 1)
    bounds = {
        "sm": sm_us,
        "l2": (k * (m * ceil_div(n, spec.tile_n) + n * weight_reads) + out_bytes) / costs.l2_rate,
        "memory": (k * (m + n) + out_bytes) / (costs.memory_rate / memory_slowdown),
    }
    score = start_us + together(bounds.values(), costs.overlap)
    return Choice(spec, launch, score, {"start": start_us, **bounds})
