"""Stand-ins for Gluon's language and its NVIDIA instructions. `stand_in` finds each by the object that it replaces."""

import functools
from types import FunctionType, ModuleType, SimpleNamespace

import numpy
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.language.extra import cuda

from fusewright.device import versions
from support.emulator import ptx
from support.emulator.block import Barrier, Block
from support.emulator.values import as_tensor, number, numpy_dtype, to_array, to_float32, to_tensor

LAYOUT = SimpleNamespace()  # stands for every layout
LAYOUT.parent = LAYOUT
_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Memory:
    """A view of shared memory."""

    layout = LAYOUT

    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    def index(self, place):
        assert 0 <= number(place) < self.shape[0]
        return Memory(self.array[number(place)], self.dtype)

    def slice(self, start, length, dim=0):
        start, end, dim = number(start), number(start) + number(length), number(dim)
        assert end <= self.shape[dim]
        return Memory(self.array[(slice(None),) * dim + (slice(start, end),)], self.dtype)

    def reshape(self, shape):
        return Memory(self.array.reshape(list(map(number, shape))), self.dtype)

    def permute(self, order):
        return Memory(self.array.transpose(order), self.dtype)

    def reinterpret(self, dtype, shape, layout):
        return Memory(self.array.view(numpy_dtype(dtype)), dtype).reshape(shape)

    def load(self, layout):
        return to_tensor(self.array, self.dtype)

    def store(self, tensor):
        assert tensor.dtype == self.dtype and to_array(tensor).shape == self.shape
        self.array[...] = to_array(tensor)
        Block.current.unfenced[store := object()] = self.array
        Block.current.role.seen_stores.add(store)

    def spoil(self):
        """With all bits set, which is NaN in every float format and in FP8 codes."""
        self.array.view(f"i{self.array.itemsize}")[...] = -1
        return self

    def start_copy(self):
        """Returns the function that ends it, which takes the values."""
        address, targets = self.spoil().array.ctypes.data, Block.current.targets
        assert address not in targets, "two copies race to one tile"
        targets.add(address)

        def land(values):
            targets.remove(address)
            self.array[...] = 0
            self.array[tuple(map(slice, values.shape))] = values

        return land

    def read_asynchronously(self):
        written = Block.current.unfenced.values()
        assert not any(numpy.shares_memory(array, self.array) for array in written), "a store lacks its fence"
        return self.array.copy()


def fence_async_shared(cluster=False):
    """Covers the stores of other roles too, if a barrier has ordered them before it. cp.async needs no fence here."""
    block = Block.current
    for store in block.role.seen_stores:
        block.unfenced.pop(store, None)
    block.role.seen_stores.clear()


def _barrier_at(memory):
    return Block.current.barriers[memory.array.ctypes.data]


def barrier_init(memory, count):
    Block.current.barriers[memory.array.ctypes.data] = Barrier(number(count))


def barrier_arrive(memory, *, count=1, pred=True, nbytes=0):
    if number(pred):
        _barrier_at(memory).update(number(count), number(nbytes), Block.current.role.seen_stores)
        Block.current.pause()


def barrier_wait(memory, phase, pred=True, deps=()):
    barrier, parity, wanted = _barrier_at(memory), number(phase), number(pred)
    Block.current.pause(lambda: not wanted or barrier.phase % 2 != parity)
    if wanted:
        Block.current.role.seen_stores |= barrier.seen_stores


class Descriptor:
    """Made from Triton's, which has checked its arguments."""

    def __init__(self, real):
        base, self.block_shape, self.layout = real.base.detach(), real.block_shape, real.layout
        self.dtype = _DTYPES.get(base.dtype) or getattr(tl, str(base.dtype).removeprefix("torch."))
        self.block_type = SimpleNamespace(nbytes=int(numpy.prod(self.block_shape)) * base.itemsize)
        matrix = base.as_strided(real.shape, real.strides)
        self._array = (matrix.view(torch.uint16) if base.dtype == torch.bfloat16 else matrix).numpy()

    def window(self, corner, memory):
        assert list(memory.shape) == self.block_shape and memory.dtype == self.dtype
        corner = list(map(number, corner))
        assert min(corner) >= 0
        return self._array[tuple(slice(at, at + size) for at, size in zip(corner, self.block_shape, strict=True))]


def tma_load(source, corner, barrier, target, pred=True):
    if not number(pred):
        return
    window, end_copy = source.window(corner, target), target.start_copy()

    def land():
        end_copy(window)
        _barrier_at(barrier).update(0, -source.block_type.nbytes)

    Block.current.copies.append(land)


def tma_store(target, corner, source):
    Block.current.role.tma_stores.append((target.window(corner, source), source, source.read_asynchronously()))


def tma_store_wait(pendings):
    stores = Block.current.role.tma_stores
    while len(stores) > number(pendings):
        window, source, seen = stores.popleft()
        assert source.array.tobytes() == seen.tobytes(), "a tile changed while it was being stored"
        window[...] = seen[tuple(map(slice, window.shape))]


def _after_earlier_copies(land):
    """One role's cp.async copies land in order."""
    role = Block.current.role
    role.copies.append(land)
    role.issued += 1
    Block.current.copies.append(lambda: role.copies.popleft()())


def cp_async(target, pointers, mask=None, **cache_hints):
    values = to_array(tl.load(pointers, mask))  # zeros where it is masked
    assert values.shape == target.shape and pointers.dtype.element_ty == target.dtype
    _after_earlier_copies(functools.partial(target.start_copy(), values))


def cp_async_arrive(memory, increment_count=True):
    barrier, threads = _barrier_at(memory), 32 * Block.current.role.warps
    if increment_count:
        barrier.update(-threads)
    _after_earlier_copies(lambda: barrier.update(threads))


def cp_async_commit():
    Block.current.role.groups.append(Block.current.role.issued)


def cp_async_wait(num_outstanding=0):
    role = Block.current.role
    needed = max(role.groups[: max(0, len(role.groups) - number(num_outstanding))], default=0)
    Block.current.pause(lambda: role.issued - len(role.copies) >= needed)


def _product(left, right):
    assert left.dtype == right.dtype
    arrays = (each.array if isinstance(each, Memory) else to_array(each) for each in (left, right))
    return numpy.matmul(*(to_float32(array, left.dtype) for array in arrays))


def mma_v2(left, right, total, input_precision=None):
    return to_tensor(_product(left, right) + to_array(total), tl.float32)


def warpgroup_mma(left, right, total, use_acc=True, is_async=False):
    shared = [(operand, operand.read_asynchronously()) for operand in (left, right) if isinstance(operand, Memory)]
    result = _product(left, right)
    if number(use_acc):
        result += total.result if isinstance(total, SimpleNamespace) else to_array(total)
    wgmma = SimpleNamespace(result=result, shared=shared, done=False)
    Block.current.role.wgmmas.append(wgmma)
    return wgmma if is_async else warpgroup_mma_wait(0, [wgmma])


def warpgroup_mma_wait(num_outstanding, deps):
    Block.current.pause()
    running = Block.current.role.wgmmas
    while len(running) > num_outstanding:
        wgmma = running.popleft()
        wgmma.done = True
        for operand, seen in wgmma.shared:
            assert operand.array.tobytes() == seen.tobytes(), "an operand changed under its WGMMA"
    assert all(dep.done for dep in deps if isinstance(dep, SimpleNamespace)), "a WGMMA is read before it has ended"
    results = [to_tensor(dep.result, tl.float32) if isinstance(dep, SimpleNamespace) else dep for dep in deps]
    return results[0] if len(results) == 1 else tuple(results)


def allocate_shared_memory(dtype, shape, layout, value=None):
    memory = Memory(numpy.empty(list(map(number, shape)), numpy_dtype(dtype)), dtype).spoil()
    if value is not None:
        memory.store(value)
    return memory


def full(shape, value, dtype, layout=None):
    return tl.full(shape, value, tl.float32 if dtype.is_floating() else dtype).to(dtype)


def warp_specialize(roles, worker_num_warps, worker_num_regs=None):
    return Block.current.specialize(roles, list(map(number, worker_num_warps)))


def _nothing(*arguments):
    pass


def _same(tensor, *hints, **named):
    return tensor


_STAND_INS = [
    (gl.allocate_shared_memory, allocate_shared_memory),
    (gl.arange, lambda start, end, layout=None: tl.arange(number(start), number(end))),
    (gl.convert_layout, _same),
    (gl.full, full),
    (gl.full_like, lambda like, value: full(like.shape, value, like.dtype)),
    (gl.inline_asm_elementwise, ptx.inline_asm_elementwise),
    (gl.max_constancy, _same),
    (gl.max_contiguous, _same),
    (gl.multiple_of, _same),
    (gl.num_warps, lambda: Block.current.role.warps),
    (gl.set_auto_layout, _same),
    (gl.static_range, range),
    (gl.to_tensor, as_tensor),
    (gl.warp_specialize, warp_specialize),
    (gl.zeros, lambda shape, dtype, layout=None: full(shape, 0, dtype)),
    (gl.zeros_like, lambda like, dtype=None, layout=None: full(like.shape, 0, dtype or like.dtype)),
    (versions.barrier, _nothing),
    (versions.reinterpret, Memory.reinterpret),
    (versions.keep_alive, _nothing),
    (versions.cp_async, cp_async),
    (versions.tma_load, tma_load),
    (versions.tma_store, tma_store),
    (hopper.tma.store_wait, tma_store_wait),
    (ampere.async_copy.mbarrier_arrive, cp_async_arrive),
    (ampere.async_copy.commit_group, cp_async_commit),
    (ampere.async_copy.wait_group, cp_async_wait),
    (hopper.mbarrier.init, barrier_init),
    (hopper.mbarrier.arrive, barrier_arrive),
    (hopper.mbarrier.expect, lambda memory, nbytes, pred=True: barrier_arrive(memory, pred=pred, nbytes=nbytes)),
    (hopper.mbarrier.wait, barrier_wait),
    (hopper.fence_async_shared, fence_async_shared),
    (ampere.mma_v2, mma_v2),
    (hopper.warpgroup_mma, warpgroup_mma),
    (hopper.warpgroup_mma_wait, warpgroup_mma_wait),
    (cuda.gdc_wait, _nothing),
    (cuda.gdc_launch_dependents, _nothing),
]
_BY_ID = {id(real): emulated for real, emulated in _STAND_INS}


def _missing(name):
    def fail(*arguments, **named):
        raise NotImplementedError(f"the emulator has no stand-in for {name}; add one to {__name__}")

    return fail


class _Module:
    """One of Gluon's. What is left of its language is Triton's."""

    def __init__(self, module, faults):
        self._module, self._faults = module, faults

    def __getattr__(self, name):
        if name.endswith("Layout"):
            return lambda *arguments, **named: LAYOUT
        value = getattr(self._module, name)
        if self._module is gl and id(value) not in _BY_ID and hasattr(tl, name):
            return getattr(tl, name)
        return stand_in(value, self._faults) or value


def stand_in(value, faults):
    """For a global of a kernel's module, or None if it needs none. `faults` has faulty functions, by the right's id."""
    if found := faults.get(id(value)) or _BY_ID.get(id(value)):
        return found
    if isinstance(value, ModuleType):
        return _Module(value, faults) if value.__name__.startswith(gl.__name__) else None
    if isinstance(value, FunctionType) and (value.__module__ or "").startswith(gl.__name__):
        return _missing(f"{value.__module__}.{value.__name__}")
    return None
