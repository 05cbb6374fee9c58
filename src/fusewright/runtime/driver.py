"""Launching through the CUDA driver's public calls, which takes a third of the host time of Triton's launcher.

A launch keeps its config, its packed parameters and its encoded TMA descriptors as bytes. A call copies them to a block
of memory, and changes only the addresses and the stream.
"""

import ctypes
import functools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from fusewright.runtime.internals import Binary
from fusewright.runtime.plan import SPAN, Plan

# A step takes a call's buffers, their addresses and the stream.
Step = Callable[[list[Any], list[int], int], None]

_FORMATS = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_TMA_TYPES = {torch.int16: 1, torch.int32: 3, torch.int64: 5, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_TMA_BYTES, _L2_PROMOTION_128, _UNIT_STEPS = 128, 2, struct.pack("5I", *[1] * 5)
_CLUSTER_ATTRIBUTE, _PDL_ATTRIBUTE, _MAX_DYNAMIC_SHARED, _PREFER_SHARED = 4, 6, 8, 1
_CONFIG = struct.Struct("=7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count
_STREAM_AT = 32
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # CUlaunchAttribute: its id, and up to three values
_attribute_arrays: dict[bytes, Any] = {}  # launches hold their addresses


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def bind_context(index: int) -> bool:
    """Whether the thread had none. PyTorch gives a thread its context only at the first call that needs one."""
    cuda, context, device = library(), c_void_p(), c_int()
    _check(cuda.cuCtxGetCurrent(byref(context)))
    if context.value:
        return False
    _check(cuda.cuDeviceGet(byref(device), index))
    _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
    _check(cuda.cuCtxSetCurrent(context))
    return True


def _again(status: int, index: int, function: Any, *arguments: Any) -> None:
    """After a call that failed: repeats it if the thread had no context, whatever the status, and otherwise raises."""
    _check(function(*arguments) if bind_context(index) else status)


@functools.cache
def _version() -> int:
    version = c_int()
    _check(library().cuDriverGetVersion(byref(version)))
    return version.value


@functools.cache
def _attributes(pdl: bool, cluster: int) -> tuple[int, int]:
    """The address of a launch's attributes, and their count."""
    listed = [(_PDL_ATTRIBUTE, 1, 0, 0)] * pdl + [(_CLUSTER_ATTRIBUTE, cluster, 1, 1)] * (cluster > 1)
    packed = b"".join(_ATTRIBUTE.pack(*each) for each in listed)
    array = _attribute_arrays.setdefault(packed, (c_uint64 * (len(packed) // 8)).from_buffer_copy(packed))
    return ctypes.addressof(array) if listed else 0, len(listed)


def _types(nested: Sequence[Any]) -> Iterator[str]:
    for each in nested:
        if isinstance(each, tuple):
            yield from _types(each)
        else:
            yield each


def declared_sizes(ptx: str, name: str) -> list[int]:
    """The bytes of each of a kernel's parameters, as its PTX declares them."""
    start = ptx.index(f".entry {name}(")
    declared = re.findall(r"\.param\b[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", ptx[start : ptx.index(")", start)])
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


class Layout:
    """Where a launch's `count` leaves go in a block: TMA descriptors, the config, then a word for each value.

    Triton drops what it has made a constant, follows a descriptor with its shape and strides, and ends with pointers to
    scratch that our kernels do not use. This raises unless the PTX declares exactly that.
    """

    def __init__(self, binary: Binary, names: Sequence[str], count: int) -> None:
        self.binary, types = binary, list(_types([binary.types[name] for name in names]))
        self.config_at = _TMA_BYTES * len(binary.boxes)
        self.boxes = [(struct.pack(f"{len(box)}I", *box[::-1]), swizzle) for box, swizzle in binary.boxes]
        self.scalars = [place for place, name in enumerate(types) if name in _FORMATS]  # these three index the leaves
        self.descriptors = [place for place, name in enumerate(types) if name.startswith("tensordesc")]
        self.pointers = [place for place, name in enumerate(types) if name.startswith("*")]
        formats = {place: _FORMATS[types[place]] for place in self.scalars}
        for place, (box, _) in zip(self.descriptors, binary.boxes, strict=True):
            formats[place] = "i" * len(box) + "q" * len(box)
        words = "".join(f"{code}{8 - struct.calcsize(code)}x" for code in "".join(formats.values()))
        self.values = struct.Struct(f"{_CONFIG.format}{words}")
        formats |= dict.fromkeys([*self.pointers, count, count + 1], "Q")

        offset, parameters = self.config_at + _CONFIG.size, dict[int, list[tuple[int, int]]]()  # offsets and sizes
        for place, codes in formats.items():
            own = [(offset + 8 * number, struct.calcsize(code)) for number, code in enumerate(codes)]
            if place in self.descriptors:
                own.insert(0, (_TMA_BYTES * self.descriptors.index(place), _TMA_BYTES))
            parameters[place], offset = own, offset + 8 * len(codes)
        self.size, self.first_pointer = offset, (self.config_at + self.values.size) // 8
        self.offsets, sizes = zip(*(each for place in sorted(parameters) for each in parameters[place]), strict=True)
        if len(types) != count or list(sizes) != declared_sizes(binary.ptx, binary.name):
            raise ValueError(f"the parameters of {binary.name} are not laid out as expected")


class Function:
    """A kernel in a GPU's memory."""

    def __init__(self, layout: Layout, index: int, pdl: bool) -> None:
        cuda, binary, module = library(), layout.binary, c_void_p()
        self.layout, self.index, self.pdl, self._handle = layout, index, pdl, c_void_p()
        self.idle: list[tuple[Any, ...]] = []  # a thread takes a block for itself, since the driver releases the GIL
        bind_context(index)
        _check(cuda.cuModuleLoadData(byref(module), binary.cubin))
        _check(cuda.cuModuleGetFunction(byref(self._handle), module, binary.name.encode()))
        if binary.shared_bytes > 48 * 1024:
            _check(cuda.cuFuncSetCacheConfig(self._handle, _PREFER_SHARED))
            _check(cuda.cuFuncSetAttribute(self._handle, _MAX_DYNAMIC_SHARED, binary.shared_bytes))

    def new_block(self) -> tuple[Any, ...]:
        """Its bytes, its words, the stream's word, where each descriptor lies, and what the driver is given."""
        layout, cuda = self.layout, library()
        memory = (ctypes.c_char * (layout.size + _TMA_BYTES))()
        skipped = -ctypes.addressof(memory) % _TMA_BYTES
        start, view = ctypes.addressof(memory) + skipped, memoryview(memory).cast("B")[skipped:][: layout.size]
        table = (c_uint64 * len(layout.offsets))(*[start + offset for offset in layout.offsets])
        places = [(c_void_p(start + at), c_void_p()) for at in range(0, layout.config_at, _TMA_BYTES)]
        launch = functools.partial(cuda.cuLaunchKernelEx, c_void_p(start + layout.config_at), self._handle, table, None)
        replace = places and cuda.cuTensorMapReplaceAddress
        stream_word = (layout.config_at + _STREAM_AT) // 8
        return view, view.cast("Q"), stream_word, places, replace, launch


@functools.lru_cache(maxsize=256)
def _encoding(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
    """The driver lists dimensions from the innermost, and takes strides in bytes for all but that one.

    The last item is whether the tensor spans under 128 KiB.
    """
    itemsize, words = dtype.itemsize, f"{len(shape)}Q"
    steps = struct.pack(words, *[itemsize * stride for stride in strides[-2::-1]], 0)
    is_small = itemsize * (sum(map(operator.mul, shape, strides)) - sum(strides)) + 1 < 128 * 1024
    return 0 if itemsize == 1 else _TMA_TYPES[dtype], len(shape), struct.pack(words, *shape[::-1]), steps, is_small


def _encode(where: c_void_p, address: c_void_p, encoding: tuple[Any, ...], box: tuple[bytes, int], index: int) -> None:
    (dtype, rank, shape, strides, is_small), (sides, swizzle) = encoding, box
    arguments = where, dtype, rank, address, shape, strides, sides, _UNIT_STEPS, 0, swizzle, _L2_PROMOTION_128, 0
    if status := (encode := library().cuTensorMapEncodeTiled)(*arguments):
        _again(status, index, encode, *arguments)
    # As CUTLASS and Triton do: up to 13.1 the driver sets a bit that is wrong for a tensor of under 128 KiB.
    if is_small and _version() <= 13010:
        c_uint32.from_address((where.value or 0) + 8).value &= ~(1 << 21)


class Launcher:
    """One launch of a plan. Its descriptors are encoded in the first call, which brings real addresses."""

    __slots__ = "_descriptors", "_function", "_packed", "_pointers", "_sources"

    def __init__(
        self, function: Function, grid: tuple[int, ...], leaves: Sequence[Any], plan: Plan, cluster: int = 1
    ) -> None:
        layout, starts = function.layout, plan.starts
        values, self._function = [leaves[place] for place in layout.scalars], function
        pointers, sources, descriptors = [], [], []
        for word, place in enumerate(layout.pointers, layout.first_pointer):
            if address := leaves[place]:  # an empty tensor's stays 0
                buffer = address // SPAN - 1
                pointers.append((word, buffer, address - starts[buffer]))
        for number, place in enumerate(layout.descriptors):
            tma = leaves[place]
            values += tma.shape + tma.strides
            sources.append(tma.buffer)
            descriptors.append((number, tma.offset, _encoding(tma.tensor.dtype, tma.shape, tma.strides)))
        attributes = _attributes(function.pdl, cluster)
        config = *(*grid, 1, 1)[:3], layout.binary.threads, 1, 1, layout.binary.shared_bytes, 0, *attributes
        try:
            packed = layout.values.pack(*config, *values)
        except OverflowError:  # too large a float becomes infinity
            packed = layout.values.pack(*config, *[ctypes.c_float(x).value if type(x) is float else x for x in values])
        packed = (bytes(layout.config_at) + packed).ljust(layout.size, b"\0")
        self._packed: tuple[bytes, Any] = packed, None  # with the addresses of its descriptors' buffers
        self._pointers, self._descriptors = tuple(pointers), tuple(descriptors)
        self._sources = operator.itemgetter(*sources, -1)  # the null makes a tuple of even one source

    def run(self, buffers: list[Any], addresses: list[int], stream: int) -> None:
        function = self._function
        try:
            block = function.idle.pop()
        except IndexError:
            block = function.new_block()
        packed, words, stream_word, places, replace_address, launch = block
        packed[:], encoded = self._packed
        if places and (wanted := self._sources(addresses)) != encoded:
            for number, offset, encoding in self._descriptors:
                if not encoded or wanted[number] != encoded[number]:
                    where, address = places[number]
                    address.value = wanted[number] + offset
                    if not encoded:
                        _encode(where, address, encoding, function.layout.boxes[number], function.index)
                    elif status := replace_address(where, address):
                        _again(status, function.index, replace_address, where, address)
            self._packed = packed.tobytes(), wanted
        for word, buffer, offset in self._pointers:
            words[word] = addresses[buffer] + offset
        words[stream_word] = stream
        if status := launch():
            _again(status, function.index, launch)
        function.idle.append(block)


def _clear(buffer: int, offset: int, nbytes: int, index: int, _: Any, addresses: list[int], stream: int) -> None:
    arguments = c_void_p(addresses[buffer] + offset), 0, c_size_t(nbytes), c_void_p(stream)
    if status := (clear := library().cuMemsetD8Async)(*arguments):
        _again(status, index, clear, *arguments)


def memset(buffer: int, offset: int, nbytes: int, index: int) -> Step:
    return functools.partial(_clear, buffer, offset, nbytes, index)
