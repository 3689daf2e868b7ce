import pytest

from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.choose import ranked
from cutegen.ops import gemm


@pytest.fixture
def force(monkeypatch):
    """Make blockwise_gemm use one layout, and optionally one size of cluster."""

    def use(layout, cluster_ctas=None):
        def choose(problem, machine, among=None):
            spec = variants.derive(machine.arch, layout, problem.epilogue, machine.debug)
            choices = ranked(problem, machine, [spec])
            return next(c for c in choices if cluster_ctas in (None, c.launch["cluster_ctas"]))

        monkeypatch.setattr(gemm, "choose", choose)
        monkeypatch.setattr(gemm._PLANS, "_plans", {})

    return use
