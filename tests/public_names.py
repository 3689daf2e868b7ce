"""The public interface as objects: the names in each `__all__`, and their classes' members."""

import importlib
import importlib.util
import inspect

import torch

PACKAGES = [
    name
    for name in ("cutegen", "cutegen.nn", "cutegen.generator", "cutegen.vllm")
    if importlib.util.find_spec(name)
]
_SPECIAL = ("__call__", "__contains__", "__bool__")
_TORCH_HOOKS = set(dir(torch.nn.Module)) - {"forward", "to", "state_dict"}


def exported():
    """Return the exported functions and classes by their full names."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        values = {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
        found |= {name: value for name, value in values.items() if callable(value)}
    return found


def members(owner):
    """Return a class's public methods and properties, without those that it has from torch."""
    found = {}
    for base in reversed(owner.__mro__ if inspect.isclass(owner) else ()):
        if base.__module__.startswith("cutegen"):
            for name, member in vars(base).items():
                is_public = not name.startswith("_") or name in _SPECIAL
                is_hook = issubclass(owner, torch.nn.Module) and name in _TORCH_HOOKS
                value = getattr(owner, name) if is_public and not is_hook else None
                if inspect.isroutine(value) or isinstance(member, property):
                    found[name] = value
    return {name: value for name, value in found.items() if value is not None}


def everything():
    """Return the exported names and all their members."""
    found = exported()
    for name, owner in list(found.items()):
        found |= {f"{name}.{member}": value for member, value in members(owner).items()}
    return found


def signature(value):
    """Return the parameters of a function, method or constructor; a property or error has none."""
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    return [x for x in inspect.signature(value).parameters.values() if x.name != "self"]
