"""Every private name of torch and Triton that a call depends on, each with a public substitute.

A probe tries the private name before it is used. If a release has changed it, the substitute takes its place, and calls
get slower but stay right. `FUSEWRIGHT_PUBLIC_ONLY=1` fails every probe. `device/versions.py` has Gluon's differences.
"""

import functools
import inspect
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.compiler import is_compiling

Found = TypeVar("Found")
probed: dict[str, bool] = {}  # whether each shortcut that has been tried works


def _choose(name: str, probe: Callable[[], Found], substitute: Found) -> Found:
    try:
        if os.environ.get("FUSEWRIGHT_PUBLIC_ONLY", "0") in ("", "0"):
            found, probed[name] = probe(), True
            return found
    except Exception:
        pass
    probed[name] = False
    return substitute


def _require(condition: object) -> None:
    if not condition:
        raise LookupError("the private interface has changed")


# torch


def _probe_observers() -> Callable[[], bool]:
    keys, profiling = torch._C._dispatch_tls_local_include_set, torch.autograd._profiler_enabled
    usual = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
    unusual = ~usual.raw_repr()

    def is_observed() -> bool:
        return profiling() or keys().raw_repr() & unusual != 0

    _require(isinstance(is_observed(), bool))
    return is_observed


# Whether a mode, a transform, a tracer or the profiler must see this thread's operators.
is_observed = _choose("skipping PyTorch's dispatcher", _probe_observers, lambda: True)


def _probe_forward_mode() -> Callable[[], bool]:
    forward_ad = torch.autograd.forward_ad
    _require(isinstance(forward_ad._current_level, int))
    return lambda: forward_ad._current_level >= 0


may_have_tangents = _choose("skipping the check for tangents", _probe_forward_mode, lambda: True)


@functools.cache
def _matcher() -> Callable[..., Callable[..., bool]] | None:
    def probe() -> Callable[..., Callable[..., bool]]:
        def matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
            guards = torch._C._dynamo.guards.TensorGuards
            return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

        like = torch.zeros(2, 2, device="cpu")
        matches, others = matcher(like), (like[:1], like.T, like.int(), like.to("meta"), torch._neg_view(like))
        _require(matches(like.clone()) and not any(map(matches, (*others, like.clone().requires_grad_()))))
        return matcher

    with torch.inference_mode(False), torch.enable_grad():
        return _choose("comparing tensors in C++", probe, None)


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A test of whether other, distinct tensors have these ones' types, shapes, strides, dtypes, devices and need for a
    gradient. It is torch.compile's guard, and several times as fast as Python.
    """
    make = _matcher()
    return make(*tensors) if make else None


def _probe_autocast() -> Callable[[], bool]:
    _require(isinstance(torch._C._is_any_autocast_enabled(), bool))
    return torch._C._is_any_autocast_enabled


may_autocast = _choose("skipping the check for autocast", _probe_autocast, lambda: True)


def _probe_kept_graph() -> Callable[[], bool]:
    _require(isinstance(torch._C._autograd._get_current_graph_task_keep_graph(), bool))
    return torch._C._autograd._get_current_graph_task_keep_graph


# In a backward pass: whether its saved tensors may be read again.
may_keep_graph = _choose("overwriting saved tensors", _probe_kept_graph, lambda: True)


def _assert_on_the_host(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# For a compiled or captured call, which cannot wait for a tensor's value.
assert_on_device = _choose("asserting without waiting", lambda: cast(Any, torch._assert_async), _assert_on_the_host)


def _probe_subclasses() -> Callable[..., Any]:
    disabled = torch._C.DisableTorchFunctionSubclass

    def call(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with disabled():
            return function(*args, **kwargs)

    return call


# Calls a torch function as if its tensors were of no subclass. `types` must be empty.
call_without_subclasses = _choose("passing by tensor subclasses", _probe_subclasses, torch.Tensor.__torch_function__)


def _public_variable(name: str, /) -> Callable[[], object]:
    return lambda: os.environ.get(name)


def _probe_environment() -> Callable[[str], Callable[[], object]]:
    stored = os.environ._data  # type: ignore[attr-defined]
    _require(all(os.environ.encodekey(name) in stored for name in os.environ))
    return lambda name: functools.partial(stored.get, os.environ.encodekey(name))


# Gives a reader of a variable's current value, perhaps as bytes. `os.environ.get` takes ten times as long.
raw_variable = _choose("reading the environment", _probe_environment, _public_variable)


def variable(name: str) -> Callable[[], str | None]:
    """A reader that is quick while the variable is unset, and that torch.compile can trace."""
    raw = raw_variable(name)
    return lambda: os.environ.get(name) if is_compiling() or raw() else None


class Device(NamedTuple):
    """What a plan asks of a device on each call."""

    is_current: Callable[[], bool]
    stream: Callable[[], int]
    empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # on the current device


def public_device(device: torch.device) -> Device:
    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return Device(lambda: True, lambda: 0, empty)
    return Device(
        lambda: torch.cuda.current_device() == device.index,
        lambda: torch.cuda.current_stream(device).cuda_stream,
        empty,
    )


@functools.cache
def quick_device(device: torch.device) -> Device:
    """The functions that Inductor's code calls. Its allocation ignores `torch.use_deterministic_algorithms`."""
    public, index = public_device(device), device.index

    def probe() -> Device:
        current, empty = torch._C._cuda_getDevice, torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        found = Device(lambda: current() == index, functools.partial(torch._C._cuda_getCurrentRawStream, index), empty)
        with torch.cuda.device(device):
            made = found.empty((0, 2), (2, 1), torch.int16)
            _require(found.is_current() and found.stream() == public.stream())
        _require((made.shape, made.stride(), made.dtype, made.device) == ((0, 2), (2, 1), torch.int16, device))
        return found

    return _choose("quick allocation", probe, public) if device.type == "cuda" else public


class Int4Kernel(NamedTuple):
    """PyTorch's product with 4-bit weights on a CPU. Its weights are bytes [rows / block, columns, block / 2]."""

    multiply: Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor], torch.Tensor]  # x, bytes, group size, factors
    block: int
    pairs_neighbours: bool  # whether a byte holds neighbouring rows, or rows that are half a block apart


def _probe_int4() -> Int4Kernel:
    """The order depends on the instruction set, so each that is known is tried on the identity."""
    multiply, cpu = cast(Any, torch)._weight_int4pack_mm_for_cpu, torch.device("cpu")
    codes = torch.randint(16, (128, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8, device=cpu)
    factors = torch.tensor([2, 16], dtype=torch.bfloat16, device=cpu).repeat(1, 128, 1)
    identity = torch.eye(32, dtype=torch.bfloat16, device=cpu)
    # On x86, only the loop without vector instructions pairs neighbours, and it is slower than dequantising.
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    for block in 64, 32, 16:
        blocks = codes.view(-1, block, 32)
        low, high = (blocks[:, ::2], blocks[:, 1::2]) if is_arm else blocks.chunk(2, 1)
        packed = (low + 16 * high).mT.reshape(128, 16).contiguous()
        if torch.equal(multiply(identity, packed, 32, factors).T, 2 * codes.bfloat16()):
            return Int4Kernel(multiply, block, is_arm)
    raise LookupError("the kernel's order is not known")


def _choose_apart(name: str, probe: Callable[[], Found]) -> Found | None:
    """On a thread of its own, which no mode of the caller's reaches: fake tensors or autocast would fail the probe."""
    found: list[Found | None] = []
    thread = threading.Thread(target=lambda: found.append(_choose(name, probe, None)))
    thread.start()
    thread.join()
    return found[0]


@functools.cache
def int4_kernel() -> Int4Kernel | None:
    """None where PyTorch has no fast one. The reference then serves."""
    return _choose_apart("the CPU's int4 kernel", _probe_int4)


@functools.cache
def cpu_attention() -> Callable[..., tuple[torch.Tensor, torch.Tensor]] | None:
    """SDPA's kernel for a CPU, which also returns the LSE, and takes fewer KV heads. If None, the reference serves."""

    def probe() -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
        attend = cast(Any, torch)._scaled_dot_product_flash_attention_for_cpu
        k = torch.eye(8, dtype=torch.float32, device="cpu")
        q, k = k.repeat(1, 4, 1, 1), torch.stack([k, 2 * k])[None]
        out, lse = attend(q, k, k, is_causal=False, attn_mask=None, scale=0.5)
        scores = 0.5 * (each := k.repeat_interleave(2, 1))
        _require(torch.allclose(out, scores.softmax(-1) @ each, atol=1e-3))
        _require(torch.allclose(lse, scores.logsumexp(-1), atol=1e-3))
        return attend

    return _choose_apart("the CPU's attention kernel", probe)


# Triton


def callees(function: Any) -> list[Any]:
    """The device functions that a kernel or a device function names."""
    from triton.runtime.jit import JITCallable

    names = function.fn.__code__.co_names
    named = [function.fn.__globals__.get(name) for name in names]
    named += [vars(module).get(name) for module in filter(inspect.ismodule, named) for name in names]
    return [each for each in named if isinstance(each, JITCallable)]


def _hash_callees_first(function: Any, seen: set[int]) -> None:
    if function.hash is not None or id(function) in seen:
        return
    seen.add(id(function))
    for callee in callees(function):
        _hash_callees_first(callee, seen)
    try:
        _ = function.cache_key
    except BaseException:
        function.hash = None  # Triton would keep its placeholder, which does not depend on the source
        raise


def settle_cache_key(function: Any) -> None:
    """Triton's cache key for a function depends on which of its callees already have theirs.

    Left alone, a kernel would miss the disk cache in a process that had compiled other kernels first.
    """
    _choose("stable keys in Triton's cache", lambda: _hash_callees_first(function, set()), None)


def allow_compile_hooks(kernel: Any) -> None:
    """Triton gives a compile hook the kernel's constants as JSON, and cannot write a named tuple or a function."""

    def patch() -> None:
        call_hook = kernel._call_hook
        signature = inspect.signature(call_hook)
        _require("constants" in signature.parameters)

        def with_plain_constants(*arguments: Any, **named: Any) -> Any:
            bound = signature.bind(*arguments, **named)
            plain = (bool, int, float, str, type(None))
            bound.arguments["constants"] = {
                path: value if isinstance(value, plain) else repr(value)
                for path, value in bound.arguments["constants"].items()
            }
            return call_hook(*bound.args, **bound.kwargs)

        kernel._call_hook = with_plain_constants

    if "_call_hook" not in vars(kernel):
        _choose("describing kernels to Triton's compile hooks", patch, None)


class Binary(NamedTuple):
    """What the CUDA driver needs to know of a compiled kernel."""

    name: str
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    types: dict[str, Any]  # of each argument as Triton names them, such as "*bf16"; a tuple for a tuple
    boxes: list[tuple[list[int], int]]  # of each TMA descriptor: the box of one copy, and the driver's swizzle mode


_triton_settings: Any = None  # once a kernel has been loaded


def is_triton_hooked() -> bool:
    """Whether a tool is waiting to hear of Triton's launches, which the CUDA driver's would pass by."""
    hook = _triton_settings and _triton_settings.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def binary(compiled: Any, accept: Callable[[Binary], Found]) -> Found | None:
    """What `accept` makes of the kernel, or None if Triton's own launcher must run it."""

    def probe() -> Found | None:
        global _triton_settings
        from triton import knobs

        facts = compiled.metadata
        descriptors = facts.tensordesc_meta or []
        _require(facts.num_ctas == 1 and not facts.launch_cooperative_grid and not facts.instrumentation_mode)
        _require(not (facts.global_scratch_size or facts.profile_scratch_size))
        _require(not any(each["fp4_padded"] for each in descriptors) and hasattr(knobs.runtime, "launch_enter_hook"))
        _triton_settings = knobs.runtime
        boxes = [(each["block_size"], each["swizzle"]) for each in descriptors]
        code = compiled.name, compiled.asm["cubin"], compiled.asm["ptx"]
        return accept(Binary(*code, 32 * facts.num_warps, facts.shared, compiled.src.signature, boxes))

    return _choose("launching through the CUDA driver", probe, None)


def absent_gpu(vendor: str, arch: int | str) -> AbstractContextManager[None]:
    """Inside, Triton compiles for this GPU in the whole process. Only `fusewright compile` and the tests need it."""
    import triton
    from triton.backends.compiler import GPUTarget

    class AbsentDriver:
        def get_current_device(self) -> object:
            return vendor, arch  # Triton keys its compiled kernels by this

        def get_current_stream(self, device: object) -> int:
            return 0

        def get_current_target(self) -> GPUTarget:
            return GPUTarget(vendor, arch, 64 if vendor == "hip" else 32)

    @contextmanager
    def active() -> Iterator[None]:
        previous = getattr(triton.runtime.driver, "_active", None)
        triton.runtime.driver.set_active(AbsentDriver())
        try:
            yield
        finally:
            triton.runtime.driver.set_active(previous)

    return active()
