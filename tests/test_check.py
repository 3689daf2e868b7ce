"""`cutegen check` without a GPU: its cases' reach, its subprocess, its measure of error."""

import inspect
import os
import time
from dataclasses import replace

import pytest
import torch

from cutegen import archs
from cutegen._errors import CompileError
from cutegen.check import jobs, runner
from cutegen.check.cases import CASES
from cutegen.check.trial import worst_error
from cutegen.check.worker import TaskError, Worker
from cutegen.core.pipeline import Pipeline
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.jit import build
from cutegen.runtime import driver

ROUTES = [*map(jobs.Route, archs.ARCHS), jobs.Route("sm90", "dsl")]
# The large calls' inputs would take the CPU minutes to make.
SMALL_CASES = [replace(case, large=case.small) for case in CASES.values()]


def card_of(arch):
    return driver.Device(0, arch.cards, arch.capability, arch.sm_count)


def surveyed(route):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "device", lambda index: card_of(archs.get(route.arch)))
        return jobs.needed([job for x in SMALL_CASES for job in jobs.survey(x, route, "cpu")])


@pytest.fixture(scope="module")
def every_job():
    return {route: surveyed(route) for route in ROUTES}


def descendants(cls):
    return {x for child in cls.__subclasses__() for x in (child, *descendants(child))}


def test_the_cases_reach_every_schedule(every_job):
    reached_classes = set()
    for route, found in every_job.items():
        listed = catalog.catalog(archs.get(route.arch), route.language)
        for step, _ in enumerate(jobs.STEPS):
            specs = {spec for job in found for spec in job.launched[step]}
            assert {x.schedule_name for x in listed} - {x.schedule_name for x in specs} == set()
            reached_classes |= set(map(type, specs))
        # Only opt-in jobs take opt-in kernels, and each such schedule is timed by one.
        assert not any(x.opt_in for job in found if not job.route.native for x in job.specs)
        timed = {name for job in found for name in job.timed_schedules}
        assert {x.schedule_name for x in listed if x.opt_in} - timed == set()
        # Two opt-in classes under one name would share a verdict.
        kinds = {(x.schedule_name, type(x)) for x in listed if x.opt_in}
        assert len(kinds) == len(dict(kinds))
    ours = [x for x in descendants(Spec) if x.__module__.startswith("cutegen.")]
    leaves = {x for x in ours if not inspect.isabstract(x) and not descendants(x) & set(ours)}
    assert leaves - reached_classes == set()


def test_every_kernel_with_a_pipeline_first_runs_with_bounded_waits(every_job):
    assert jobs.STEPS[0].debug
    specs = {x for found in every_job.values() for job in found for x in job.launched[0]}
    waiting = [x for x in specs if any(isinstance(r, Pipeline) for _, r in x.shared.placed)]
    assert len(waiting) > 50
    assert [x.name for x in waiting if not x.debug] == []


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_a_job_launches_the_kernels_that_it_vouches_for(every_job, dry, monkeypatch, arch):
    monkeypatch.setattr(driver, "device", lambda index: card_of(archs.get(arch)))
    cases = {case.title: case for case in SMALL_CASES}
    for job in every_job[jobs.Route(arch)]:
        if job.route.native or not job.is_choice:
            dry.clear()
            with jobs.following(job.route):
                cases[job.title].trial(True, "cpu").call()
            assert tuple(dict.fromkeys(dry)) == job.launched[-1]


def test_the_error_is_that_of_the_worst_row():
    expected = torch.ones(100, 4, dtype=torch.float64)
    result = expected.float()
    assert worst_error(result, expected) == 0
    result[7, 0] = 1.5
    assert worst_error((expected, result), (expected, expected)) == pytest.approx(0.25)
    result[7, 0] = torch.nan
    assert worst_error(result, expected) == torch.inf
    expected[7, 0] = torch.nan  # unspecified
    assert worst_error(result, expected) == 0
    assert worst_error(result[:1], expected) == torch.inf


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ((time.sleep, 60), r"^hang: no answer within 2 s"),
        ((os.abort,), r"^crash: the process got signal 6"),
        ((os._exit, 3), r"^crash: the process ended with status 3"),
        (
            (exec, "for i in range(9): print(f'thread {i} timed out', flush=True)\n1 / 0"),
            r"^ZeroDivisionError: division by zero\nthread 8 timed out$",
        ),
    ],
    ids=["hang", "signal", "exit", "exception"],
)
def test_a_failure_is_reported_and_the_next_task_gets_a_new_process(task, message):
    worker = Worker(timeout=2)
    try:
        first = worker.run(os.getpid)
        assert worker.run(os.getpid) == first != os.getpid()
        with pytest.raises(TaskError, match=message):
            worker.run(*task)
        assert worker.run(os.getpid) != first
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
    finally:
        worker.close()


def test_a_kernel_that_does_not_compile_fails_alone(monkeypatch):
    specs = catalog.matching(archs.SM90, ["moe_align_*"])
    bad = max(specs, key=lambda spec: len(spec.name))

    def compile_all(given, *options):
        if bad in given:
            raise CompileError(f"nvrtc could not compile {bad.name} for sm_90a:\nan error")

    monkeypatch.setattr(build, "compile_all", compile_all)
    refused = runner.compiled(specs, archs.SM90, None, lambda: None)
    assert list(refused) == [bad]
    job = jobs.Job("a call", jobs.Route("sm90"), ((bad,),) * len(jobs.STEPS))
    (outcome,) = runner.outcomes(None, [job], refused)
    assert outcome.failure.endswith("an error")
