"""Makes Triton's interpreter agree with a GPU on bf16 and FP8.

It keeps those types as integers: it multiplies and compares their bit patterns, and truncates when it
converts. Inside `exact_floats` it computes through fp32 and rounds as PyTorch does.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl

_NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}
_one_kernel_at_a_time = threading.Lock()  # the interpreter keeps its state in globals


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar not in _NARROW:
        return handle
    dtype, _ = _NARROW[handle.dtype.scalar]
    return type(handle)(torch.tensor(handle.data).view(dtype).float().numpy(), tl.float32)


def _narrow(handle: Any, target: Any) -> Any:
    dtype, bits = _NARROW[target]
    values = torch.tensor(handle.data.astype(numpy.float32))
    if dtype.itemsize == 1:
        values = values.clamp(-448, 448)  # the GPU saturates
    return type(handle)(values.to(dtype).view(bits).numpy(), target)


def _skip_idle_work(interpreter: Any, patches: ExitStack) -> None:
    """Halves a launch's time. Each device call patches the language anew, and overflow is computed but not reported."""
    patch_language, scopes = interpreter._patch_lang, {}

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patches.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
    patches.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", options))


@contextmanager
def exact_floats() -> Iterator[None]:
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot
    patch_tensor = interpreter._patch_lang_tensor

    def exact_cast(self: Any, source: Any, target: Any, *_: Any) -> Any:
        source = _widen(source)
        return _narrow(source, target.scalar) if target.scalar in _NARROW else cast(self, source, target)

    def exact_binary(self: Any, left: Any, right: Any, operation: Callable[..., Any]) -> Any:
        result = binary(self, _widen(left), _widen(right), operation)
        rounds = left.dtype.scalar in _NARROW and result.data.dtype != bool
        return _narrow(result, left.dtype.scalar) if rounds else result

    def exact_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, _widen(left), _widen(right), *rest)

    def patch_tensor_for_numpy_2(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    methods: dict[str, Any] = dict(cast_impl=exact_cast, create_fp_to_fp=exact_cast)
    methods |= dict(binary_op=exact_binary, create_dot=exact_dot)
    with _one_kernel_at_a_time, ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(builder, **methods))
        patches.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_for_numpy_2))
        _skip_idle_work(interpreter, patches)
        yield
