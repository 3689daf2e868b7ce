"""The interface that users' code and pickled models depend on, as data.

To record a release, run `python tests/released_interface.py > tests/data/interface-NAME.json`.
"""

import io
import json
import pickle
import sys

import public_names
import torch

import cutegen
from cutegen.nn._hf_layers import ModelExperts


def parameters(value):
    """Return each parameter as [name, kind, default]. A required one has the default None."""
    return [
        [x.name, x.kind.name, None if x.default is x.empty else _default(x.default)]
        for x in public_names.signature(value)
    ]


def _default(value):
    is_sentinel = type(value) is object or repr(value) == "<unchanged>"
    return "<unchanged>" if is_sentinel else repr(value)


def bases(error):
    return [x.__name__ for x in error.__mro__[1:-2]]


def schemas():
    assert cutegen.attention  # Importing the ops registers them.
    found = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in found if schema.name.startswith("cutegen::"))


def picklable():
    """Return one of each object that a converted model, or a user's own module, may hold."""
    values = (torch.arange(128 * 128.0) % 37 - 18).view(1, 128, 128)
    int4, fp8 = (cutegen.quantize_weight(values, x) for x in ("int4", "fp8-block"))
    matrix = cutegen.quantize_weight(values[0], "int4")
    experts = cutegen.pack_experts(int4, int4, int4)
    fp8_experts = cutegen.pack_experts(fp8, fp8, fp8, activation_dtype=torch.float8_e4m3fn)
    return [
        matrix, cutegen.pack_weight(matrix), experts, fp8_experts, cutegen.nn.MarlinLinear(matrix),
        cutegen.nn.BlockwiseLinear(fp8), cutegen.nn.Experts(experts), ModelExperts(experts),
    ]  # fmt: skip


def pickled_classes():
    """Return the module and name of each of cutegen's classes that those objects' pickles hold."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("cutegen"):
                found.add(f"{module}:{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(picklable()))).load()
    return sorted(found)


def record():
    public = public_names.everything()
    errors = {k: x for k, x in public.items() if isinstance(x, type) and issubclass(x, Exception)}
    return {
        "signatures": {name: parameters(value) for name, value in public.items()},
        "error_bases": {name: bases(error) for name, error in errors.items()},
        "schemas": schemas(),
        "pickled_classes": pickled_classes(),
    }


def write(recorded, file):
    """Write JSON with one line for each entry."""
    parts = []
    for title, entries in recorded.items():
        if isinstance(entries, dict):
            lines, ends = [f"{json.dumps(k)}: {json.dumps(x)}" for k, x in entries.items()], "{}"
        else:
            lines, ends = map(json.dumps, entries), "[]"
        parts.append(f' "{title}": {ends[0]}\n  ' + ",\n  ".join(lines) + f"\n {ends[1]}")
    file.write("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    write(record(), sys.stdout)
