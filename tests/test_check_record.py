"""What `cutegen check` records on a stand-in Blackwell card, and which kernels the ops then take.

The command, its planning, the record and the ops' choice are real. Only running a kernel is not.
"""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from checkout import ROOT

import cutegen
from cutegen import archs
from cutegen._errors import CompilerNotFoundError
from cutegen.check import jobs, measure, runner, session
from cutegen.check.cases import CASES
from cutegen.check.worker import TaskError
from cutegen.cli import shared
from cutegen.core.choice import Machine
from cutegen.core.tuned import TunedConfigs
from cutegen.emitters import catalog
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.jit import build, checked, kernels, tuning
from cutegen.runtime import bundle, driver
from cutegen.runtime.artifact import Binary

CARD = "a stand-in card"
FIXTURE = ROOT / "tests/data/check-format-1.json"
DENSE = {title: x for title, x in CASES.items() if x.name == "blockwise_gemm"}
FEW, MANY = sorted(DENSE, key=lambda title: DENSE[title].large["m"])
blackwell = pytest.mark.parametrize("gpu", ["sm100", "sm120"], indirect=True)
on_sm100 = pytest.mark.parametrize("gpu", ["sm100"], indirect=True)
REAL_LOAD = kernels._load


def operands(m, n, k):
    def fp8(rows):
        return torch.empty(rows, k, dtype=torch.float8_e4m3fn)

    blocks = -(-k // 128)
    return fp8(m), torch.empty(m, blocks), fp8(n), torch.empty(-(-n // 128), blocks)


@cache
def survey(title, route, chip):
    def make(draw, **sizes):  # planning reads no values, which would take seconds to draw
        trial = DENSE[title].trial(False, "cpu")
        return replace(trial, call=type(trial.call)(cutegen.blockwise_gemm, *operands(**sizes)))

    return jobs.survey(replace(DENSE[title], make=make), route, "cpu")


class Gpu:
    """Takes the worker's place. A test sets its opt-in kernels' speedups and faults."""

    def __init__(self, chip, launched, file):
        self.chip, self.launched, self.file = chip, launched, file
        self.name, self.speedups = CARD, {FEW: 2, MANY: 2}
        self.fault = lambda title, route, step: 0

    def device(self, index):
        return driver.Device(0, self.name, self.chip.capability, self.chip.sm_count)

    def run(self, function, title, route, *step):
        if function is measure.survey:
            return survey(title, route, self.chip)
        if function is measure.verify:
            return self.fault(title, route, *step) or 0.001, 0.005
        return [10 / self.speedups[title] if each.native else 10 for each in route]

    def close(self):
        pass

    def takes_opt_in(self, title=MANY):
        """Whether a call takes an opt-in kernel, as it would in a new process."""
        checked.preferred.cache_clear()
        kernels.choose_afresh()
        cutegen.blockwise_gemm(*operands(**DENSE[title].large))
        return self.launched[-1].opt_in is not None


@pytest.fixture
def gpu(request, dry, monkeypatch, tmp_path):
    card = Gpu(archs.chip(request.param), dry, tmp_path / "config/check.json")
    monkeypatch.setenv("CUTEGEN_CHECK_FILE", str(card.file))
    monkeypatch.setattr(driver, "device", card.device)
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "version", lambda: (13, 0))
    monkeypatch.setattr(shared, "card", lambda command, language: card.device(0))
    monkeypatch.setattr(session, "Worker", lambda timeout: card)
    monkeypatch.setattr(runner, "CASES", DENSE)
    monkeypatch.setattr(build, "compile_all", lambda *given: None)
    monkeypatch.setattr(kernels, "_bundled", {})
    return card


@blackwell
def test_a_pass_turns_the_faster_schedules_on(gpu, cli):
    assert not gpu.takes_opt_in()
    assert f"{CARD}: not checked" in cli("doctor")[1]
    status, report = cli("check")
    assert status == 0
    assert all(x in report for x in (CARD, "nvrtc", build.release(), "| 1.0e-03 | 0.005 | 5.0 |"))
    assert gpu.takes_opt_in(FEW)
    assert gpu.takes_opt_in(MANY)
    standing = "passed, at 2.00 times the default kernels' speed, so it is on"
    assert f"`{gpu.launched[-1].schedule_name}`: {standing}" in report
    assert f"{gpu.launched[-1].schedule_name}: {standing}" in cli("doctor")[1]
    for settings in ({"native": False}, {"batch_invariant": True}):
        with cutegen.override(**settings):
            assert not gpu.takes_opt_in()
    gpu.name = "another card"
    assert not gpu.takes_opt_in()


@pytest.mark.parametrize(
    ("gpu", "speedups", "taken"),
    [
        ("sm100", (0.8, 2), (False, True)),  # few tokens have a schedule of their own
        ("sm100", (1.5, 1.01), (True, False)),
        ("sm120", (1, 2), (True, True)),  # one schedule, and a memory-bound call cannot gain
        ("sm120", (0.8, 2), (False, False)),
        ("sm120", (1.01, 1.01), (False, False)),
    ],
    indirect=["gpu"],
)
def test_a_schedule_that_is_not_faster_stays_off(gpu, cli, speedups, taken):
    gpu.speedups = dict(zip((FEW, MANY), speedups, strict=True))
    assert cli("check")[0] == 0
    assert (gpu.takes_opt_in(FEW), gpu.takes_opt_in(MANY)) == taken


def hang(title, route, step):
    if route.native and not step.debug and step.is_large:
        raise TaskError("hang: no answer within 60 s")


def wrong_config(title, route, step):
    return route.native and route.schedule is not None and title == FEW and 0.3


@blackwell
@pytest.mark.parametrize(("fault", "said"), [(hang, "hang: no"), (wrong_config, "wrong result")])
def test_a_failure_withdraws_a_pass(gpu, cli, fault, said):
    assert cli("check")[0] == 0
    assert gpu.takes_opt_in()
    gpu.fault = fault
    status, report = cli("check")
    assert status == 1
    assert said in report
    assert "`blockwise_gemm/mma` | blockwise_gemm m=16 n=7168 k=8192 | passed" in report
    assert not gpu.takes_opt_in()
    assert "failed, so it is off" in cli("doctor")[1]


@on_sm100
def test_an_interrupted_check_keeps_its_failures_and_grants_nothing(gpu, cli):
    def interrupt(title, route, step):
        if title == FEW:
            raise KeyboardInterrupt
        return earlier(title, route, step)

    gpu.fault, earlier = interrupt, lambda *given: 0
    assert cli("check")[0] != 0
    assert not gpu.takes_opt_in()
    gpu.fault = earlier
    assert cli("check")[0] == 0
    gpu.fault, earlier = interrupt, hang
    assert cli("check")[0] != 0
    assert not gpu.takes_opt_in()


@on_sm100
def test_patterns_limit_what_is_recorded(gpu, cli):
    assert cli("check", "*/tcgen05_swap_ab")[0] == 0
    assert list(checked.entries(gpu.file, CARD, "sm100")) == ["blockwise_gemm/tcgen05_swap_ab"]
    assert (gpu.takes_opt_in(FEW), gpu.takes_opt_in(MANY)) == (True, False)
    status, said = cli("check", "gemm")
    assert status == 1
    assert "no schedule matches 'gemm'; they are blockwise_gemm/mma, " in said


@on_sm100
@pytest.mark.parametrize("part", ["cutegen", "compiler", "toolchain"])
def test_a_pass_holds_for_one_build(gpu, cli, monkeypatch, part):
    assert cli("check")[0] == 0
    changed = {**checked.this_build(gpu.chip), part: "another"}
    monkeypatch.setattr(checked, "this_build", lambda *given: changed)
    assert not gpu.takes_opt_in()
    assert "checked only with other kernels or another compiler" in cli("doctor")[1]


@on_sm100
def test_a_bundle_must_come_from_the_checked_compiler(gpu, cli, monkeypatch, tmp_path):
    def no_compiler(language):
        raise CompilerNotFoundError("found none")

    assert cli("check")[0] == 0
    own = checked.this_build(gpu.chip)["compiler"]
    spec = catalog.named("moe_align_sm100")
    built = [(kernels.emit(spec), Binary(b"", ""))]
    monkeypatch.setattr(build, "compiler_for", no_compiler)
    for compiler, is_taken in ((own, True), ("nvrtc 99.0", False)):
        options = {"release": build.release(), "arch": "sm100", "command": ""}
        bundle.write(tmp_path / compiler, built, compiler=compiler, **options)
        cutegen.load(tmp_path / compiler)
        assert gpu.takes_opt_in() == is_taken


@on_sm100
def test_format_1_opens_and_what_is_not_replaced_stays(gpu, cli, monkeypatch):
    gpu.file.parent.mkdir()
    shutil.copy(FIXTURE, gpu.file)
    stored = json.loads(FIXTURE.read_text())["cards"][CARD]
    with monkeypatch.context() as patch:
        patch.setattr(
            checked, "this_build", lambda x: stored["sm100"]["blockwise_gemm/mma"]["build"]
        )
        assert (gpu.takes_opt_in(FEW), gpu.takes_opt_in(MANY)) == (False, True)
    gpu.name = "another card"
    assert cli("check")[0] == 0
    cards = json.loads(gpu.file.read_text())["cards"]
    assert cards[CARD] == stored
    written = cards["another card"]["sm100"]["blockwise_gemm/mma"]
    assert written.keys() == stored["sm100"]["blockwise_gemm/mma"].keys()


@on_sm100
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"cards": {', '"cards": ', "Expecting"),
        ('"format_version": 1', '"format_version": 2', "format_version is 2; this release reads 1"),
        ("cutegen check", "cutegen tuning", "its format is not 'cutegen check'"),
        ('"passed": false', '"passed": "false"', "does not say whether it passed"),
        (": 0.5", ": NaN", "has a speedup that is no positive number"),
        ('"build"', '"built"', "names no build"),
    ],
)
def test_a_damaged_or_newer_record_is_left_alone(gpu, cli, old, new, said):
    gpu.file.parent.mkdir()
    gpu.file.write_text(text := FIXTURE.read_text().replace(old, new))
    with pytest.warns(cutegen.TuningWarning, match="The ops take no opt-in kernel"):
        assert not gpu.takes_opt_in()
    status, message = cli("check")
    assert status == 1
    assert said in message
    assert said in cli("doctor")[1]
    assert gpu.file.read_text() == text


@blackwell
def test_the_setting_outranks_the_variable_and_that_the_record(gpu, cli, monkeypatch):
    monkeypatch.setenv("CUTEGEN_NATIVE", "1")
    assert gpu.takes_opt_in()
    with cutegen.override(native=False):
        assert not gpu.takes_opt_in()
    assert cli("check")[0] == 0
    monkeypatch.setenv("CUTEGEN_NATIVE", "0")
    assert not gpu.takes_opt_in()
    with cutegen.override(native=True):
        assert gpu.takes_opt_in()
    monkeypatch.setenv("CUTEGEN_NATIVE", "maybe")
    with pytest.raises(cutegen.ArgumentError, match="CUTEGEN_NATIVE is 'maybe'; it must be 1, 0"):
        gpu.takes_opt_in()
    with pytest.raises(TypeError, match="native is 1; it must be True, False or None"):
        cutegen.override(native=1)


@blackwell
def test_a_tuned_config_cannot_turn_a_schedule_on(gpu):
    problem = GemmProblem(**DENSE[MANY].large)
    choice = choose(problem, Machine(gpu.chip, gpu.chip.sm_count, native=True))
    warns = pytest.warns(cutegen.TuningWarning, match="an opt-in kernel that is off")
    with tuning.trying(TunedConfigs({str(problem): choice.label})), warns:
        assert not gpu.takes_opt_in()


@pytest.mark.parametrize("gpu", ["sm90"], indirect=True)
@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_hopper_checks_only_the_default_kernels_and_refuses_the_others(gpu, cli, monkeypatch, arch):
    status, report = cli("check", "--arch", arch)
    assert status == 0
    assert f"not run, since {CARD} lacks" in report
    assert list(checked.entries(gpu.file, CARD, arch)) == ["blockwise_gemm/mma"]
    with cutegen.override(arch=arch):
        assert not gpu.takes_opt_in()
        monkeypatch.setattr(kernels, "_load", REAL_LOAD)
        refusal = pytest.raises(cutegen.UnsupportedError, match=f"which {CARD} lacks; with native")
        with cutegen.override(native=True), refusal:
            gpu.takes_opt_in()


def test_without_a_gpu_it_says_so(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, said = cli("check")
    assert (status, said) == (
        1,
        "cutegen: check needs a GPU, and torch sees none; try `cutegen doctor`",
    )
