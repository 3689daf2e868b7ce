"""The plug-in's environment variables, and the releases of vLLM that it is tested with."""

import importlib.metadata
import os

from cutegen import ArgumentError, UnsupportedError

VARIABLE = "CUTEGEN_VLLM"
BUNDLE_VARIABLE = "CUTEGEN_VLLM_BUNDLE"
PARTS = ("attention", "linear", "moe", "fusion")
TESTED_SERIES = "0.36"
_OFF = ("", "0", "false", "no", "none", "off")


def is_asked_for() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() not in _OFF


def parts() -> tuple[str, ...]:
    """Return the kinds of layer that the user asked for. There are none if the plug-in is off."""
    if not is_asked_for():
        return ()
    value = os.environ[VARIABLE]
    words = set(value.lower().replace(",", " ").split())
    if not words or words - {"all", *PARTS}:
        raise ArgumentError(
            f"{VARIABLE} is {value!r}; it must be 'all', or a list out of {','.join(PARTS)}. "
            "Unset it to run vLLM on its own kernels"
        )
    return tuple(part for part in PARTS if words & {"all", part})


def bundle() -> str | None:
    return os.environ.get(BUNDLE_VARIABLE) or None


def tested_release() -> str:
    """Return the version of the installed vLLM, which must be one that the plug-in is tested with.

    The plug-in replaces private functions of vLLM, which any other series may have changed.
    """
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(
            f"vLLM is not installed; the plug-in needs: pip install 'vllm=={TESTED_SERIES}.*'"
        ) from None
    if not version.startswith(f"{TESTED_SERIES}."):
        raise UnsupportedError(
            f"vLLM is {version}, and cutegen's plug-in is tested only with {TESTED_SERIES}.x. "
            f"Install such a release, or unset {VARIABLE}"
        )
    return version
