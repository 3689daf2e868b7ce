from dataclasses import replace

import pytest
import torch

import cutegen
from cutegen.emitters.attention import choose as attention
from cutegen.emitters.gemm import choose_grouped, variants
from cutegen.emitters.gemm.choose import ranked
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.ops import _marlin_steps, _replay, _steps, gemm, grouped, paged, prefill


@pytest.fixture(autouse=True)
def share_the_memory():
    """Some tests take tens of gigabytes, which tests in other processes need back."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def target(request):
    """It holds for the whole process, since some tests start threads."""
    cutegen.configure(arch=request.param.name)
    yield request.param
    cutegen.configure(arch=None)


def _divided(choices, k, splits):
    """The first launch with clusters of so many CTAs, or with about so many stripes to a tile."""
    if splits is None:
        return choices[0]
    if "least_blocks" not in choices[0].launch:
        return next(c for c in choices if c.launch["cluster_ctas"] == splits)
    choice = min(choices, key=lambda c: bool(c.launch["least_blocks"]) != (splits > 1))
    least = choice.launch["least_blocks"] and max(k // 128 // splits, 1)
    return replace(choice, launch=choice.launch | {"least_blocks": least})


@pytest.fixture
def force(monkeypatch):
    """Make blockwise_gemm use one layout, and optionally one size of cluster or stripe."""

    def use(layout, splits=None):
        def choose(problem, machine, among=None):
            spec = variants.derive(machine.arch, layout, problem.epilogue, machine.debug)
            return _divided(ranked(problem, machine, [spec]), problem.k, splits)

        monkeypatch.setattr(gemm, "choose", choose)
        monkeypatch.setattr(gemm._PLANS, "_plans", {})

    return use


@pytest.fixture
def force_marlin(monkeypatch, target):
    """The same for marlin_gemm. The default is the target's first layout, at its tallest."""

    def use(layout=None, splits=1, height=max):
        layout = layout or marlin_variants.entries(target)[0]

        def choose(problem, machine, among=None):
            spec = marlin_variants.derive(
                target, layout, problem.dtype, problem.packing, problem.use
            )
            choices = [c for c in marlin.ranked(problem, machine) if c.spec.name == spec.name]
            rows = height(choice.launch.get("tile_rows", 0) for choice in choices)
            choices = [choice for choice in choices if choice.launch.get("tile_rows", 0) == rows]
            return _divided(choices, problem.k, splits)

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


@pytest.fixture(params=[(128, 1), (256, 1), (128, 2), (256, 2)], ids="{0[0]}wide{0[1]}".format)
def each_grouped_kernel(request, monkeypatch):
    """Make the grouped GEMM prefer one width of tile, and lone CTAs or pairs."""
    width, ctas = request.param

    def choose(problem, machine, among=None):
        choices = choose_grouped.ranked(problem, machine)
        return min(
            choices, key=lambda c: (c.spec.tile_n != width, c.launch["cluster_ctas"] != ctas)
        )

    monkeypatch.setattr(grouped, "choose", choose)
    monkeypatch.setattr(_steps._PLANS, "_plans", {})
    monkeypatch.setattr(_replay._SCRIPTS, "_plans", {})
