"""Collecting the kernels and the workspace that calls need, without running them.

As in the executor, a call is planned on symbols and its plan serves all calls that pass the same
guards. Here a plan's function only makes meta outputs and computes the workspace's size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegen import _settings
from cutegen.core.picker import Picker
from cutegen.core.spec import Spec
from cutegen.core.symbolic import Trace, code_of, value_of
from cutegen.jit import kernels
from cutegen.ops import _library as library
from cutegen.ops._execute import Results, Selector, define, key_terms
from cutegen.ops._signature import PlannedCall, Signature, plan_call

_MOST_PLANS = 512  # beyond these, the calls have too little in common to pay for tracing
# A meta tensor has no address. Guards test only alignment and overlap, and this has the same.
_ADDRESS = "({0}.untyped_storage()._cdata << 48) + {0}.storage_offset() * {0}.itemsize"


class Observer:
    """Takes the ops' calls in place of the GPU.

    Args:
        picker: Gives the picker under the current settings, for a call's own `arch` or for None.
    """

    def __init__(self, picker: Callable[[str | None], Picker]) -> None:
        self.calls = self.workspace_bytes = 0
        self.specs: dict[str, Spec] = {}  # in the order of their first launch
        self.keeps_plans = False
        self._picker, self._plans = picker, 0
        self._keys: dict[Signature, Callable[[Sequence[Any]], Any]] = {}
        self._selectors: dict[Any, list[Selector]] = {}
        self._pickers: dict[Any, Picker] = {}  # the plans of one selector must share their tables

    def run_known(self, signature: Signature, arguments: Sequence[Any]) -> Results | None:
        """Return the call's outputs if a kept plan holds for it. The arguments may be anything."""
        if (key_of := self._keys.get(signature)) is None:
            return None
        try:
            selectors = self._selectors.get(key_of(arguments), ())
        except (AttributeError, TypeError, RuntimeError):  # the op's checks name what is no tensor
            return None
        for selector in selectors:
            found: Any = selector.run(0, 0, arguments)
            if found is not None:
                self._count(found[0])
                results: Results = found[1:]
                return results
        return None

    def plan(self, signature: Signature, arguments: Sequence[Any]) -> None:
        own_chip = signature.named(arguments).get("arch")  # that of an AttentionRunner
        are_ordinary = all(library.is_ordinary(x) for x in arguments if isinstance(x, Tensor))
        if self.keeps_plans and are_ordinary and self._plans < _MOST_PLANS:
            call = self._plan_and_keep(signature, arguments, own_chip)
        else:
            call = plan_call(signature, arguments, lambda: self._picker(own_chip), runs=False)
        self.specs |= {launch.spec.name: launch.spec for launch in call.plan.launches}
        self._count(value_of(call.plan.workspace_bytes))

    def _count(self, workspace_bytes: int) -> None:
        self.calls += 1
        self.workspace_bytes = max(self.workspace_bytes, workspace_bytes)

    def _plan_and_keep(
        self, signature: Signature, arguments: Sequence[Any], own_chip: str | None
    ) -> PlannedCall:
        if signature not in self._keys:
            self._keys[signature] = _key_function(signature)
        key, trace = self._keys[signature](arguments), Trace()

        def picker() -> Picker:
            return self._pickers.setdefault(key, self._picker(own_chip))

        call = plan_call(signature, arguments, picker, trace, runs=False)
        results = [code_of(call.plan.workspace_bytes)]
        objects: dict[str, Any] = {"_empty": torch.empty_strided, "_meta": torch.device("meta")}
        for name, dtype in call.outputs.items():
            if dtype is None or call.tensors[name].address is not None:
                results.append("None" if dtype is None else name)
                continue
            tensor, objects[f"_{name}_dtype"] = call.tensors[name], dtype
            geometry = f"{code_of(tensor.shape)}, {code_of(tensor.strides)}"
            results.append(f"_empty({geometry}, dtype=_{name}_dtype, device=_meta)")
        selectors = self._selectors.setdefault(key, [])
        selector = next((x for x in selectors if x.has_room_for(arguments)), None)
        if selector is None:
            selectors.append(selector := Selector(signature, arguments, _ADDRESS))
        selector.add(trace, [f"return {', '.join(results)},"], objects)
        self._plans += 1
        return call


def _key_function(signature: Signature) -> Any:
    """Return a function that gives the key of a call's selectors."""
    terms = ["_signature", "_settings.current()", "_kernels.generation", *key_terms(signature)]
    lines = [
        "def key(_arguments):",
        f"    {', '.join(each.name for each in signature.parameters)}, = _arguments",
        f"    return {', '.join(terms)}",
    ]
    objects = {"_signature": signature, "_settings": _settings, "_kernels": kernels}
    return define("key", lines, objects)
