"""Spares Triton's interpreter some work that changes no result, and that would take over half of its time."""

from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl

_INTERNALS = ("interpreter_builder", "GridExecutor", "_patch_lang", "_get_np_dtype", "_convert_float")


def skip_needless_work() -> None:
    """Call once, before any kernel is interpreted. A Triton that lacks the internals above is left as it is."""
    from triton.runtime import interpreter

    if all(hasattr(interpreter, name) for name in _INTERNALS):
        _skip_unread_overflow_checks(interpreter)
        _patch_language_once_a_launch(interpreter)
        _remember_numpy_dtypes(interpreter)
        _widen_bfloat16_by_a_shift(interpreter)


def _skip_unread_overflow_checks(interpreter: Any) -> None:
    """It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_a_launch(interpreter: Any) -> None:
    """At every call of a kernel function it searches triton.language, although its patches last the whole launch."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor: Any, *args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _remember_numpy_dtypes(interpreter: Any) -> None:
    """It builds a table of all types for each look-up."""
    look_up = interpreter._get_np_dtype
    by_name: dict[str, Any] = {}

    def remembered(dtype: Any) -> Any:
        if dtype.name not in by_name:
            by_name[dtype.name] = look_up(dtype)
        return by_name[dtype.name]

    interpreter._get_np_dtype = remembered


def _widen_bfloat16_by_a_shift(interpreter: Any) -> None:
    """It takes each number apart, as it must between any two float types."""
    convert = interpreter._convert_float

    def shift_or_convert(bits: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source == tl.bfloat16 and target == tl.float32:
            return bits.view(np.uint16).astype(np.uint32) << 16
        return convert(bits, source, target, rounding)

    interpreter._convert_float = shift_or_convert
