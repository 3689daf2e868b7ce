"""What the ops launch, in a form that does not depend on where tensors happen to lie.

`python tests/launch_record.py` rewrites the committed record after a change that is meant.
"""

import hashlib
import itertools

import planned_calls
import pytest
import stand_ins
import torch
from checkout import ROOT

import cutegen
from cutegen.core.plan import argument_names

FILE = ROOT / "tests/data/launches.txt"
TARGETS, TOKENS = ("sm90", "sm80"), (0, 1, 16, 1024)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)
    elif hasattr(value, "state_dict"):
        yield from (x for name, x in value.state_dict().items() if "header" not in name)


def launches(taken, call):
    """Run a call on the stand-ins, and return each launch's kernel and named arguments.

    An address becomes the number of an argument's or result's storage and an offset in it. Any
    other is numbered by its first appearance.
    """
    del taken[:], taken.launches[:]
    results = call()
    known = _tensors([call.args, list(call.keywords.values()), results])
    storages, others = [x.untyped_storage() for x in known], {0: "null"}

    def place(address):
        for number, storage in enumerate(storages):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return f"tensor {number} + {address - storage.data_ptr()}"
        return others.setdefault(address, f"temporary {len(others)}")

    def described(spec, values):
        tensors = argument_names(spec)[0]
        return spec.name, {k: place(x) if k in tensors else x for k, x in values.items()}

    return list(itertools.starmap(described, zip(taken, taken.launches, strict=True)))


def lines(taken):
    """Yield a line for each call: its kernels and grids, then a digest of all their arguments."""
    for arch, tokens in itertools.product(TARGETS, TOKENS):
        for name, call in planned_calls.calls(tokens):
            with cutegen.override(arch=arch):
                found = launches(taken, call)
            grids = "".join(f"{k}<{x['ctas']},{x['cluster_ctas']}> " for k, x in found)
            digest = hashlib.sha256(repr(found).encode()).hexdigest()[:8]
            yield f"{name}, {tokens} tokens: {grids}{digest}"


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch:
        FILE.write_text("\n".join(lines(stand_ins.dry(patch))) + "\n")
