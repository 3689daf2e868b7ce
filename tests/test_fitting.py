"""Timing, judging and fitting a cost model, on one whose right constants are known."""

import json
import sys
from dataclasses import dataclass

import pytest
import torch

from benchmarks import fitting

PROBLEMS = ["1", "3", "9", "27", "held-out/5"]


@dataclass(frozen=True)
class Costs:
    start_us: float
    item_us: float


def scores(costs, problem):
    size = int(problem.removeprefix("held-out/"))
    return {"flat": costs.start_us, "growing": costs.item_us * size}


def choice(costs, problem):
    each = scores(costs, problem)
    return min(each, key=each.get)


MODEL, TRUE = fitting.Model(Costs(2, 1), scores, choice), Costs(12, 2)
TIMES = {problem: scores(TRUE, problem) for problem in PROBLEMS}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.chdir(tmp_path)

    def main(line, time=TIMES.get):
        monkeypatch.setattr(sys, "argv", ["fitting", *line.split()])
        fitting.main("", MODEL, PROBLEMS, time)

    return main


def test_a_fit_finds_the_constants_without_the_held_out_problems():
    fitted = fitting.fit(MODEL, TIMES | {"held-out/5": {"flat": 1, "growing": 1000}})
    assert (fitted.start_us, fitted.item_us) == pytest.approx((12, 2), rel=0.02)
    assert fitted == fitting.fit(MODEL, TIMES)


def test_a_choice_is_judged_against_the_fastest_launch():
    assert fitting.judge(MODEL, MODEL.costs, TIMES).splitlines()[1:] == [
        "  fitted: 4 of 4 choices were timed; they lose 25.0% on average and 100.0% at 3",
        "  held out: 1 of 1 choices were timed; they lose 20.0% on average and 20.0% at held-out/5",
    ]
    assert fitting.judge(MODEL, TRUE, {"1": {"gone": 4}}).endswith("0 of 1 choices were timed")


def test_timing_keeps_earlier_times_and_those_before_an_interruption(run, tmp_path):
    def interrupted(problem):
        if problem == "9":
            raise KeyboardInterrupt
        return TIMES[problem]

    run("time f --only held-out*")
    with pytest.raises(KeyboardInterrupt):
        run("time f", interrupted)
    kept = {problem: TIMES[problem] for problem in ("held-out/5", "1", "3")}
    assert json.loads((tmp_path / "f").read_text()) == kept


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [("time f --only typo", json.dumps(TIMES), "no problem matches 'typo'"),
     ("time f", "my notes", "f is not JSON"),
     ("time f", '{"gpu": "H100"}', "'gpu' is not one of this model's problems"),
     ("fit f", '{"1": {"flat": 0}}', "'1' is not one of this model's problems with its times"),
     ("fit f", "[]", "does not hold timings"),
     ("fit f", '{"held-out/5": {"flat": 1}}', "no problem to fit to"),
     ("fit absent", "", "No such file")],
)  # fmt: skip
def test_bad_input_times_nothing_and_leaves_the_file(run, tmp_path, capsys, line, content, message):
    (tmp_path / "f").write_text(content)
    with pytest.raises(SystemExit):
        run(line, time=None)
    assert message in capsys.readouterr().err
    assert (tmp_path / "f").read_text() == content
