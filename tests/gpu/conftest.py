from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from blackwell import plugin as blackwell

import cutegen
from cutegen.emitters.attention import choose as attention
from cutegen.emitters.attention.problem import AttentionProblem
from cutegen.emitters.gemm import choose_grouped, variants
from cutegen.emitters.gemm.choose import ranked
from cutegen.emitters.gemm.last_wave import LastWaveSpec
from cutegen.emitters.gemm.problem import GemmProblem, GroupedProblem
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.emitters.marlin.problem import MarlinProblem
from cutegen.jit import kernels


@pytest.fixture(autouse=True)
def share_the_memory():
    """Some tests take tens of gigabytes, which tests in other processes need back."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def target(request):
    """Set the target for the whole process, since some tests start threads."""
    cutegen.configure(arch=request.param.name)
    yield request.param
    cutegen.configure(arch=None)


@pytest.fixture(autouse=True)
def language(request):
    """Set the language of a test that is marked `also_in_dsl`."""
    cutegen.configure(language=(name := getattr(request, "param", "cpp")))
    yield name
    cutegen.configure(language="cpp")


@pytest.fixture(autouse=True)
def native(request):
    """Turn the opt-in kernels on or off. If they run through the model, give its ops.Model."""
    with blackwell.running(getattr(request, "param", None)) as model:
        yield model


def _divided(choices, k, splits):
    """Return the first launch with so many CTAs in a cluster, or in a tile's stream-K split."""
    if splits is None:
        return choices[0]
    if "least_blocks" not in choices[0].launch:
        return next(c for c in choices if c.launch["cluster_ctas"] == splits)
    choice = min(choices, key=lambda c: bool(c.launch["least_blocks"]) != (splits > 1))
    least = choice.launch["least_blocks"] and max(k // 128 // splits, 1)
    return replace(choice, launch=choice.launch | {"least_blocks": least})


@pytest.fixture
def forced():
    """Give a function that makes the ops take `choose(problem, machine)` for a kind of problem."""
    with ExitStack() as stack:

        def force(kind, choose):
            def rule(problem, machine):
                return choose(problem, machine) if isinstance(problem, kind) else None

            stack.enter_context(kernels.forcing(rule))

        yield force


@pytest.fixture
def force(forced):
    """Make blockwise_gemm use one tile config, and optionally one cluster size or K split."""

    def use(layout, splits=None, cluster_ctas=1):
        def choose(problem, machine):
            spec = variants.derive(machine.arch, layout, problem.variant, machine.debug)
            if isinstance(spec, LastWaveSpec) and splits:
                grid = list(spec.grids(problem, machine))[:cluster_ctas][-1]
                return spec.launch(problem, machine, grid, min(splits, -(-problem.k // 128)))
            return _divided(ranked(problem, machine, [spec]), problem.k, splits)

        forced(GemmProblem, choose)

    return use


@pytest.fixture
def force_marlin(forced, target):
    """Make marlin_gemm use one tile config: by default the target's first, at its tallest."""

    def use(layout=None, splits=1, height=max):
        layout = layout or marlin_variants.entries(target)[0]

        def choose(problem, machine):
            spec = marlin_variants.derive(
                target, layout, problem.dtype, problem.packing, problem.variant
            )
            choices = [c for c in marlin.ranked(problem, machine) if c.spec.name == spec.name]
            rows = height(choice.launch.get("tile_rows", 0) for choice in choices)
            choices = [choice for choice in choices if choice.launch.get("tile_rows", 0) == rows]
            return _divided(choices, problem.k, splits)

        forced(MarlinProblem, choose)

    return use


@pytest.fixture(params=[128, 192], ids="{}rows".format)
def each_tile_height(request, forced):
    """Make attention prefer one height among its narrowest layouts."""

    def rank(choice):
        spec, is_tall = choice.spec, request.param > 128
        return not spec.opt_in, spec.dim + spec.dim_v, (spec.tile_rows > 128) != is_tall

    def choose(problem, machine):
        if problem.longest is not None:  # the decode kernel's
            return None
        return min(attention.ranked(problem, machine), key=rank)

    forced(AttentionProblem, choose)


@pytest.fixture(params=[(128, 1), (256, 1), (128, 2), (256, 2)], ids="{0[0]}wide{0[1]}".format)
def each_grouped_kernel(request, forced):
    """Make the grouped GEMM prefer one width of tile, and lone CTAs or pairs."""
    width, ctas = request.param

    def choose(problem, machine):
        choices = choose_grouped.ranked(problem, machine)
        return min(
            choices, key=lambda c: (c.spec.tile_n != width, c.launch["cluster_ctas"] != ctas)
        )

    forced(GroupedProblem, choose)
