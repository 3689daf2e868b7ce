import pytest
import torch

from cutegen.emitters.attention import choose as attention
from cutegen.emitters.gemm import choose_grouped, variants
from cutegen.emitters.gemm.choose import ranked
from cutegen.emitters.marlin import choose as marlin
from cutegen.ops import _marlin_steps, _replay, _steps, gemm, grouped, paged, prefill


@pytest.fixture(autouse=True)
def share_the_memory():
    """Some tests take tens of gigabytes, which tests in other processes need back."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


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


@pytest.fixture
def force_marlin(monkeypatch):
    """Make marlin_gemm use one layout and one size of cluster."""

    def use(layout, splits=1):
        def choose(problem, machine, among=None):
            wanted = layout.widths[-1], layout.slabs, splits
            choices = marlin.ranked(problem, machine)
            return next(
                c
                for c in choices
                if (c.spec.tile_m, c.spec.slabs, c.launch["cluster_ctas"]) == wanted
            )

        monkeypatch.setattr(_marlin_steps, "choose", choose)
        monkeypatch.setattr(_steps._PLANS, "_plans", {})
        monkeypatch.setattr(_replay._SCRIPTS, "_plans", {})

    return use


@pytest.fixture(params=[128, 192], ids="{}rows".format)
def each_tile_height(request, monkeypatch):
    """Make attention prefer one height among its narrowest layouts."""

    def choose(problem, machine, among=None):
        choices = attention.ranked(problem, machine)
        return min(
            choices, key=lambda c: (c.spec.dim + c.spec.dim_v, c.spec.tile_rows != request.param)
        )

    monkeypatch.setattr(prefill, "choose", choose)
    for op in (prefill, paged):
        monkeypatch.setattr(op._PLANS, "_plans", {})


@pytest.fixture(params=[128, 256], ids="{}wide".format)
def each_grouped_kernel(request, monkeypatch):
    """Make the grouped GEMM prefer one width of tile."""

    def choose(problem, machine, among=None):
        choices = choose_grouped.ranked(problem, machine)
        return min(choices, key=lambda choice: choice.spec.tile_n != request.param)

    monkeypatch.setattr(grouped, "choose", choose)
    monkeypatch.setattr(_steps._PLANS, "_plans", {})
    monkeypatch.setattr(_replay._SCRIPTS, "_plans", {})
