import os
import subprocess
import sys

import pytest
from checkout import ROOT
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return "needs a Hopper GPU; torch sees no CUDA device"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"needs a Hopper GPU; found {torch.cuda.get_device_name()}"
    return None


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    reason = _why_no_gpu() if on_gpu else None
    for item in on_gpu:
        # A hung kernel never returns to Python, so only a watchdog thread can end the test.
        hang = pytest.mark.timeout(120, method="thread")
        item.add_marker(pytest.mark.skip(reason=reason) if reason else hang)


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
