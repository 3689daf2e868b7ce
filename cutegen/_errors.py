"""The errors that cutegen raises on purpose."""


class CutegenError(Exception):
    """The base class of every error that cutegen raises on purpose.

    Examples:
        >>> try:
        ...     cutegen.quantize_weight(torch.randn(64, 256), "int3")
        ... except cutegen.CutegenError as error:
        ...     print(error)
        format is 'int3'; it must be one of int4, int8, fp8, mxfp4, nvfp4, mxfp8, fp8-block
    """


class ArgumentError(CutegenError, ValueError):
    """An argument or a setting breaks a rule. Nothing was launched.

    The message names the argument, its value and the rule. The error is a `ValueError`, and for a
    wrong Python type or dtype also a `TypeError`.

    Examples:
        >>> try:
        ...     cutegen.quantize_weight(torch.randn(64, 256), "fp8", zero_point=True)
        ... except cutegen.ArgumentError as error:
        ...     print(error)
        zero_point is True; for fp8 it must be False
    """


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong Python type or dtype."""


class UnsupportedError(ArgumentError):
    """An `ArgumentError` for a GPU, target or model feature that cutegen has no kernel for.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 64, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> try:
        ...     out = cutegen.attention(q, k, v)
        ... except cutegen.UnsupportedError as error:  # as on a GPU before Ampere
        ...     print(f"use another attention backend: {error}")
    """


class CompileError(CutegenError, RuntimeError):
    """A kernel could not be compiled: the compiler failed, or is missing, too old or switched off.

    The error is a `RuntimeError`. Under `CUTEGEN_NO_JIT=1`, its message has the `cutegen build`
    command that adds the missing kernel to a bundle.

    Examples:
        >>> try:
        ...     q, scale = cutegen.quantize_fp8(torch.randn(16, 256, device="cuda"))
        ... except cutegen.CompileError as error:
        ...     print(f"run `cutegen doctor`: {error}")
    """


class CompilerNotFoundError(CompileError):
    """The compiler or its headers are missing, too old or switched off."""


class StorageError(CutegenError, OSError):
    """The kernel cache or an output folder could not be written. The error is an `OSError`.

    Examples:
        >>> try:
        ...     q, scale = cutegen.quantize_fp8(torch.randn(16, 256, device="cuda"))
        ... except cutegen.StorageError as error:
        ...     print(f"set CUTEGEN_CACHE_DIR to a writable folder: {error}")
    """


class BundleError(CutegenError, RuntimeError):
    """A bundle is missing, damaged or from another release.

    The error is a `RuntimeError`, and its message has the command that builds the bundle again.

    Examples:
        >>> try:
        ...     cutegen.load("no-such-bundle")
        ... except cutegen.BundleError as error:
        ...     print(error)
        no-such-bundle is not a whole bundle (...); build it with: cutegen build --out ...
    """


class CheckpointError(CutegenError, ValueError):
    """A model's config or tensors are missing, damaged or of a kind that cutegen does not read.

    The error is a `ValueError`, and its message names the file and the key or tensor.

    Examples:
        >>> try:
        ...     cutegen.nn.Checkpoint("my-model").tensor("no.such.weight")
        ... except cutegen.CheckpointError as error:
        ...     print(error)
        my-model has no tensor no.such.weight
    """


class TuningError(CutegenError, RuntimeError):
    """The tuning file or the check's record cannot be used, or a candidate gave a wrong result.

    Such a file is damaged or from a later release. The error is a `RuntimeError`. Tuning, checking
    and building raise it; the ops only give a `TuningWarning`.

    Examples:
        >>> issubclass(cutegen.TuningError, cutegen.CutegenError)
        True
    """


class TuningWarning(UserWarning):
    """The ops ignore the tuning file, one of its entries or the record of `cutegen check`.

    They use the cost model and the default kernels instead.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", cutegen.TuningWarning)  # Refuse to run untuned.
    """


class CompilerWarning(UserWarning):
    """The compiler's release is known to generate wrong code for the target.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", cutegen.CompilerWarning)  # Refuse such a compiler.
    """


class DriverError(CutegenError, RuntimeError):
    """The CUDA driver is missing or refused a call. The error is a `RuntimeError`.

    Examples:
        >>> try:
        ...     q, scale = cutegen.quantize_fp8(torch.randn(16, 256, device="cuda"))
        ... except cutegen.DriverError as error:
        ...     print(f"run `cutegen doctor`: {error}")
    """
