"""The errors that cutegen raises on purpose."""


class CutegenError(Exception):
    """The base of every error below."""


class ArgumentError(CutegenError, ValueError):
    """An argument or a setting breaks a rule. Nothing was launched."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong Python type or element type."""


class UnsupportedError(ArgumentError):
    """The target has no kernel for this."""


class CompileError(CutegenError, RuntimeError):
    """A kernel could not be compiled."""


class CompilerNotFoundError(CompileError):
    """The compiler or its headers are missing, too old or switched off."""


class StorageError(CutegenError, OSError):
    """The cache or an output folder could not be written."""


class BundleError(CutegenError, RuntimeError):
    """A bundle is missing, damaged or from another release."""


class CheckpointError(CutegenError, ValueError):
    """A model's config or tensors are missing, damaged or of a kind that cutegen does not read."""


class TuningError(CutegenError, RuntimeError):
    """The tuning file is damaged or from a later release, or a candidate gave a wrong result."""


class TuningWarning(UserWarning):
    """The ops do without the tuning file, or without one of its entries."""


class CompilerWarning(UserWarning):
    """The compiler's release is known to generate wrong code for the target."""


class DriverError(CutegenError, RuntimeError):
    """The CUDA driver is missing or refused a call."""
