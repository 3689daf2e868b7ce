"""Every call that a release accepted still means the same, and its pickles still open.

New names are free, and so are new parameters that have defaults and shift no old one.
"""

import json
import pkgutil

import public_names
import pytest
import released_interface
import torch
from checkout import ROOT

RECORDS = [json.loads(x.read_text()) for x in sorted(ROOT.glob("tests/data/interface-*.json"))]
PUBLIC = public_names.everything()
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def each(title):
    entries = [x[title].items() if isinstance(x[title], dict) else x[title] for x in RECORDS]
    flat = [entry for record in entries for entry in record]
    names = [x[0] if isinstance(x, tuple) else x.partition("(")[0] for x in flat]
    return pytest.mark.parametrize("released", flat, ids=names)


def breaks(old, new):
    """List the ways in which the parameters `new` break calls that were written for `old`."""
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    found = [f"{name} is gone" for name, _, _ in old if name not in now]
    for index, (name, kind, default) in enumerate(old):
        if name in now:
            new_index, new_kind, new_default = now.pop(name)
            is_widened = new_kind == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR")
            if (new_kind != kind and not is_widened) or (kind in POSITIONAL and new_index != index):
                found.append(f"{name} has moved")
            if default is not None and new_default != default:
                found.append(f"{name} has another default")
    required = [name for name, (_, kind, x) in now.items() if x is None and "VAR" not in kind]
    return found + [f"{name} is new and required" for name in required]


@each("signatures")
def test_old_calls_keep_their_meaning(released):
    name, parameters = released
    assert breaks(parameters, released_interface.parameters(PUBLIC[name])) == []


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4, **more: None, []),
        (lambda a, b=1, c=2: None, []),
        (lambda b=1, a=0, *, c=2: None, ["a has moved", "b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1, *, d=2: None, ["c is gone"]),
        (lambda a, b=0, *, c: None, ["b has another default", "c has another default"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_additions_pass_and_other_changes_do_not(changed, expected):
    old = released_interface.parameters(lambda a, b=1, *, c=2: None)
    assert breaks(old, released_interface.parameters(changed)) == expected


@each("error_bases")
def test_old_handlers_catch_the_same_errors(released):
    name, bases = released
    assert set(bases) <= set(released_interface.bases(PUBLIC[name]))


@each("schemas")
def test_op_schemas_only_gain_arguments_with_defaults(released):
    def described(arguments):
        return [
            (
                x.name,
                str(x.real_type),
                x.is_write,
                x.kwarg_only,
                x.has_default_value(),
                x.default_value,
            )
            for x in arguments
        ]

    old = torch._C.parse_schema(released)
    op = getattr(torch.ops.cutegen, old.name.removeprefix("cutegen::"))
    new, count = getattr(op, old.overload_name or "default")._schema, len(old.arguments)
    assert described(new.arguments[:count]) == described(old.arguments)
    assert all(x.has_default_value() for x in new.arguments[count:])
    assert described(new.returns) == described(old.returns)


@each("pickled_classes")
def test_pickled_classes_keep_their_module_paths(released):
    assert pkgutil.resolve_name(released).__name__ == released.partition(":")[2]


def test_a_releases_pickles_open_with_the_same_tensors():
    def tensors(value):
        return value.state_dict() if hasattr(value, "state_dict") else {"": value.dequantize()}

    stored = torch.load(ROOT / "tests/data/pickled-0.1.0.pt", weights_only=False)
    for old, new in zip(stored, released_interface.picklable(), strict=True):
        assert (type(old), repr(old)) == (type(new), repr(new))
        torch.testing.assert_close(tensors(old), tensors(new), rtol=0, atol=0)
