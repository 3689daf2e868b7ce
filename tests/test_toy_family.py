"""A family that this file alone defines is listed, explained, built and called."""

import json
import sys
from dataclasses import dataclass
from functools import cached_property

import pytest
import torch

import cutegen
from cutegen import cli
from cutegen._numbers import ceil_div
from cutegen.archs import ARCHS
from cutegen.core import registry
from cutegen.core.arguments import Float32, Int32, Strided
from cutegen.core.choice import Choice, Machine, first_among
from cutegen.core.dtypes import DataType
from cutegen.core.registry import Explanation, Family, Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import Spec
from cutegen.jit import kernels
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._signature import Output

TEMPLATE = """\
{% import "common/kernel.j2" as common %}
// Multiplies a vector by a number.
//
{{ common.banner(spec) }}
#include "cutegen/arch/tensors.cuh"
#include "cutegen/arch/pdl.cuh"

using namespace cutegen;

{{ common.roles(spec) }}
{{ common.signature(spec, 1) -}}
{{ "  " }}const int index = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  if (index < size) *out.at(index) = factor * *x.at(index);
}
"""

SCHEDULES = Schedules("toy_scale")


@SCHEDULES.register({"sm90": (1, 8), "sm120": (4,)})  # each target's warp counts
@dataclass(frozen=True, kw_only=True)
class ScaleSpec(Spec):
    op = "toy_scale"
    template = "toy_scale.cu.j2"
    template_text = TEMPLATE

    warps: int

    @cached_property
    def roles(self):
        return Roles((Role("worker", self.warps, "each thread scales one element"),))

    @cached_property
    def arguments(self):
        return (
            Strided("x", DataType.f32, 1, "[size]"),
            Strided("out", DataType.f32, 1, "[size]", written=True),
            Float32("factor", "what x is multiplied by"),
            Int32("size", "the length of x"),
        )

    def _validate(self):
        self._require_among(warps=(1, 4, 8))

    def _name_words(self):
        return [f"w{self.warps}"]

    def _regions(self):
        return []


def specs(arch, pattern="*"):
    tables = SCHEDULES.on(arch)
    return [schedule(arch=arch.name, warps=warps) for schedule, table in tables for warps in table]


def ranked(size, machine):
    """A launch costs one unit for each CTA and one for each warp of a CTA."""
    choices = []
    for spec in specs(machine.arch):
        ctas = ceil_div(size, spec.roles.threads)
        choices.append(Choice(spec, {"ctas": ctas, "cluster_ctas": 1}, score=ctas + spec.warps))
    return sorted(choices, key=lambda choice: choice.score)


def choose(size, machine, among=None):
    return first_among(ranked(size, machine), among)


def explain(options, machine):
    return Explanation(f"toy_scale size={options.m}", ranked(options.m, machine))


TOY = Family(
    name="toy",
    schedules=[SCHEDULES],
    catalog=specs,
    samples=specs,
    variants=specs,
    explain={"toy": explain},
    layer_kernels={"attention": lambda layer, machine: [choose(layer.dim, machine).spec]},
)


def check_scale(call):
    check.dtype("x", call.x.dtype, [torch.float32])
    check.shape("x", call.x, (call.x.numel(),), "[size]")
    check.output(call.out, call.x, call.x.shape, "[size]")
    return {"out": Output(tuple(call.x.shape), torch.float32)}


def plan_scale(planner, *, out, x, factor):
    if x.numel:
        choice = planner.choose(choose, int, (), x.shape)
        planner.launch(choice, {"x": x, "out": out, "factor": factor, "size": x.numel})


OP = Op("toy_scale", "Tensor x, float factor", outputs=["out"], check=check_scale, plan=plan_scale)


def scale(x, factor, out=None):
    return OP(out, x, factor)[0]


@pytest.fixture(autouse=True)
def registered():
    registry.register(TOY)
    yield
    del registry.FAMILIES[TOY.name]


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process, which is the only one that has the family."""

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["cutegen", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or capsys.readouterr().out

    return command


def test_it_is_listed_for_the_targets_that_have_a_table(run):
    names = [name for name in run("list", "--arch", "all").split() if name.startswith("toy")]
    assert names == ["toy_scale_sm90_w1", "toy_scale_sm90_w8", "toy_scale_sm120_w4"]
    assert run("list", "--all", "toy_*_w8").split() == ["toy_scale_sm90_w8"]


def test_it_adds_its_kernels_to_a_models(run, tmp_path):
    config = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "toy_scale_sm90_w1" in run("list", "--model", tmp_path).split()


@pytest.mark.parametrize(("size", "chosen"), [(32, "w1 ctas=1"), (4096, "w8 ctas=16")])
def test_it_is_explained(run, size, chosen):
    text = run("explain", "toy", "-m", size)
    assert text.startswith(f"toy_scale size={size} on sm90")
    assert f"Chosen: toy_scale_sm90_{chosen}" in text
    assert "each thread scales one element" in text


def test_a_target_with_no_table_is_unsupported(run):
    message = "toy_scale has no kernels for sm80; it supports sm90, sm120"
    with pytest.raises(cutegen.UnsupportedError, match=message):
        choose(32, Machine(ARCHS["sm80"], 108))
    assert run("explain", "toy", "--arch", "sm80") == f"cutegen: {message}"


def test_it_is_generated_and_built_into_a_bundle(run, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_bundled", {})
    name = "toy_scale_sm90_w8"
    run("generate", name, "--out", tmp_path / "source")
    assert "factor * *x.at(index)" in (tmp_path / "source" / f"{name}.cu").read_text()
    built = run("build", name, "--strict", "--out", tmp_path / "bundle")
    assert "wrote a bundle of 1 kernels" in built
    cutegen.load(tmp_path / "bundle")
    assert name in (tmp_path / "bundle" / "manifest.json").read_text()


def test_a_call_launches_the_chosen_kernel_with_its_arguments(dry):
    x = torch.zeros(8192)
    out = scale(x[::2], 3.0)
    (spec,), (launch,) = dry, dry.launches
    assert (spec.name, launch["ctas"]) == ("toy_scale_sm90_w8", 16)
    assert (launch["x"], launch["x_stride0"]) == (x.data_ptr(), 2)
    assert (launch["out"], launch["factor"], launch["size"]) == (out.data_ptr(), 3.0, 4096)


def test_a_call_is_checked_and_planned_without_a_gpu():
    x = torch.empty(32, device="meta")
    assert cutegen.generator.plan(scale, x, 2.0, arch="sm120").kernels == ("toy_scale_sm120_w4",)
    with pytest.raises(cutegen.ArgumentError, match=r"x is torch\.float16"):
        cutegen.generator.plan(scale, x.half(), 2.0, arch="sm90")


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() not in ((9, 0), (12, 0)),
    reason="needs a GPU that the family has a table for",
)
def test_it_runs_eagerly_and_compiled():
    x = torch.randn(5000, device="cuda")
    for size in (0, 1, 33, 4999, 5000):
        assert torch.equal(scale(x[:size], 3.0), x[:size] * 3)
    compiled = torch.compile(scale, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x[::2], -2.0), x[::2] * -2)
