"""The vLLM plug-in, which `CUTEGEN_VLLM` turns on. The names in `__all__` are public.

vLLM imports this package in each of its processes, whether or not the variable is set. So nothing
here imports vLLM until the plug-in is known to be wanted.
"""

from cutegen import __version__
from cutegen.vllm import _options, _report
from cutegen.vllm._report import LayerReport

__all__ = ["LayerReport", "register", "report"]


def register() -> None:
    """Install the plug-in in this process, if `CUTEGEN_VLLM` asks for it.

    vLLM calls this through the entry point `cutegen` of the group `vllm.general_plugins`, so a
    program does not have to. Calling it again does nothing.

    Raises:
        ArgumentError: `CUTEGEN_VLLM` has an unknown value.
        UnsupportedError: The plug-in is asked for, and vLLM is missing or is not a tested release.

    Examples:
        >>> cutegen.vllm.register()
    """
    if not (parts := _options.parts()):
        return
    _options.tested_release()
    from cutegen.vllm import _private

    _private.declare_variable(_options.VARIABLE, " ".join([__version__, *parts]))
    _private.declare_variable(_options.BUNDLE_VARIABLE, "")
    _private.on_new_worker(_attach)


def report() -> list[LayerReport]:
    """Return what the plug-in did with each layer of the model in this worker process.

    Returns:
        One entry for each attention, linear and MoE layer, a draft model's included, and one for
        each module that could be fused. The list is empty if the plug-in is off, and in a process
        that holds no model. From a program that runs an engine, ask the workers:
        `llm.apply_model(lambda model: cutegen.vllm.report())`.

    Examples:
        >>> [entry.layer for entry in cutegen.vllm.report() if not entry.served]
        []
    """
    return list(_report.entries)


def _attach(worker: object) -> None:
    from cutegen.vllm import _worker  # it imports vLLM's layers, which only a worker needs

    _worker.attach(worker)
