import os
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import stand_ins
from blackwell import plugin as blackwell
from checkout import ROOT
from hypothesis import settings

from cutegen import archs
from cutegen._errors import CompilerNotFoundError
from cutegen.core import dsl
from cutegen.jit import kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["CUTEGEN_TUNING_FILE"] = "off"
os.environ["CUTEGEN_CHECK_FILE"] = "off"
os.environ.pop("CUTEGEN_NATIVE", None)


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        choices=list(archs.ARCHS),
        help="whose kernels the GPU tests run; by default every target's that the GPU can",
    )
    blackwell.add_options(parser)


def pytest_configure(config):
    config.addinivalue_line("markers", blackwell.MARK)


@cache
def _runnable():
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        return []
    return [arch for arch in archs.ARCHS.values() if not _own().lacks(arch)]


def _own_or_hopper():
    return _own() if _runnable() else archs.SM90


def _own():
    import torch

    return archs.get(archs.of_capability(torch.cuda.get_device_capability()).name)


def pytest_generate_tests(metafunc):
    """A GPU test runs for each target, and with a `layouts` mark for each that the mark gives."""
    if "target" not in metafunc.fixturenames:
        return
    if metafunc.definition.get_closest_marker("also_in_dsl"):
        metafunc.parametrize("language", ["cpp", "dsl"], indirect=True)
    blackwell.parametrize(metafunc, _own_or_hopper())
    asked = [archs.get(name) for name in metafunc.config.getoption("target") or ()]
    targets = asked or _runnable() or [archs.SM90]
    if mark := metafunc.definition.get_closest_marker("layouts"):
        pairs = [(arch, layout) for arch in targets for layout in mark.args[0](arch)]
        ids = [f"{arch.name}-{layout.config}".replace(" ", "") for arch, layout in pairs]
        metafunc.parametrize(("target", "layout"), pairs, ids=ids, indirect=["target"])
    else:
        if metafunc.definition.get_closest_marker("own_target") and _runnable():
            targets = [arch for arch in targets if arch is _own()]
        metafunc.parametrize("target", targets, ids=lambda arch: arch.name, indirect=True)


def _has_kernels(item):
    """Whether a test's language has kernels for its target and its other parameters."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("language") != "dsl" or not (mark := item.get_closest_marker("also_in_dsl")):
        return True
    when = mark.kwargs.get("when", lambda parameters: True)
    return parameters["target"].name == dsl.TARGET and when(SimpleNamespace(**parameters))


def pytest_collection_modifyitems(items):
    own = _own_or_hopper() if any("target" in item.fixturenames for item in items) else archs.SM90
    items[:] = [item for item in items if _has_kernels(item) and blackwell.is_wanted(item, own)]

    def target_of(item):
        return item.callspec.params["target"] if "target" in item.fixturenames else None

    # Some tests take tens of gigabytes, so their copies must not run side by side.
    items.sort(key=lambda item: getattr(target_of(item), "name", ""))
    for item in items:
        if item.get_closest_marker("gpu"):
            skip = pytest.mark.skip(reason="needs a GPU that runs this target's kernels")
            # A hung kernel never returns to Python, so only a watchdog thread can end the test.
            seconds = item.get_closest_marker("timeout", pytest.mark.timeout(120).mark).args[0]
            hang = pytest.mark.timeout(seconds, method="thread")
            item.add_marker(hang if target_of(item) in _runnable() else skip)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The DSL is an optional extra, so skip a test whose kernel only the DSL could provide."""
    try:
        result = yield
    except CompilerNotFoundError as error:
        if "found no nvidia-cutlass-dsl" in str(error):
            pytest.skip("needs nvidia-cutlass-dsl, or a cache that holds the kernel")
        raise
    blackwell.require_a_modelled_launch(item)
    return result


@pytest.fixture
def dry(monkeypatch):
    """The ops check and choose on CPU tensors as on an H100, and launch nothing. It gives the list
    of the kernels that they took."""
    yield stand_ins.dry(monkeypatch)
    kernels.choose_afresh()


@pytest.fixture
def python():
    """Start Python in a fresh process that can import cutegen and the tests' helpers."""

    def start(*arguments, wait=True, prefix=(), **env):
        path = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
            | {name: str(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        if not wait:
            return process
        try:
            out, err = process.communicate(timeout=110)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    return start


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the `cutegen` command in this process. It gives the exit status and all that was said."""
    from cutegen.cli import main

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["cutegen", *map(str, words)])
        with pytest.raises(SystemExit) as caught:
            main()
        code, said = caught.value.code, "".join(capsys.readouterr())
        return (1, said + code) if isinstance(code, str) else (code, said)

    return run
