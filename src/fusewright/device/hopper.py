"""Gluon helpers for sm_90: the producer and consumer pipeline, prefetching, and layouts for TMA and WGMMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fusewright.device.versions import barrier


class Pipeline(NamedTuple):
    """Hands the slots of a buffer from one warp role to another. Both count their turns from 0."""

    full: Any
    free: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    """A role counts once in `producer_commit` or `consumer_release`, and once a thread in `producer_commit_copies`."""
    return Pipeline(make_barriers(SLOTS, WRITERS), make_barriers(SLOTS, READERS))


@gluon.jit
def _wait(barriers, turn, LAPS_AHEAD: gl.constexpr, wanted):
    turn = gl.to_tensor(turn).to(gl.uint32)
    slot, lap = (turn % barriers.shape[0]).to(gl.int32), (turn // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(slot), (lap + LAPS_AHEAD) & 1, pred=wanted)
    return slot


@gluon.jit
def producer_acquire(pipeline, turn):
    """Waits until the turn's slot may be written, and returns it."""
    return _wait(
        pipeline.free, turn, 1, True
    )  # a fresh barrier passes a wait on phase 1, so the first lap finds all free


@gluon.jit
def producer_commit(pipeline, slot):
    barrier()  # one thread arrives for the whole role
    mbarrier.arrive(pipeline.full.index(slot))


@gluon.jit
def producer_commit_copies(pipeline, slot):
    """Each thread arrives once its asynchronous copies have landed. It does not wait for that."""
    async_copy.mbarrier_arrive(pipeline.full.index(slot), increment_count=False)


@gluon.jit
def consumer_wait(pipeline, turn, wanted=True):
    """Waits until the turn's slot may be read, and returns it."""
    return _wait(pipeline.full, turn, 0, wanted)


@gluon.jit
def consumer_release(pipeline, slot):
    barrier()
    mbarrier.arrive(pipeline.free.index(slot))


@gluon.jit
def prefetch(pointers, size, wanted):
    """Brings `size` bytes at each pointer into L2. That cache is coherent, so this is never too early."""
    size = gl.to_tensor(size)
    asm: gl.constexpr = """{
        .reg .pred wanted; .reg .b64 start;
        setp.ne.b32 wanted, $3, 0;
        and.b64 start, $1, -16;
        @wanted cp.async.bulk.prefetch.L2.global [start], $2;
    }"""
    gl.inline_asm_elementwise(
        asm, "=r,l,r,r", [pointers, size.to(gl.int32) & -16, wanted.to(gl.int32)], gl.int32, False, 1
    )


@gluon.constexpr_function
def wgmma_layout(columns):
    """The accumulator of one warpgroup's matrix product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_owner_layout(lanes, elements):
    """[64, lanes × elements]: a thread has the rows that it has in a product, and `elements` neighbours of each.

    With 4 lanes the threads that share a row divide it; with 1 each of them has it all.
    """
    registers = [[0, 1 << bit] for bit in range(elements.bit_length() - 1)] + [[8, 0]]
    quad = [[0, elements], [0, 2 * elements]] if lanes == 4 else [[0, 0], [0, 0]]
    threads = [*quad, [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [64, lanes * elements])


@gluon.constexpr_function
def store_layout(columns):
    """A WGMMA's layout after one exchange between neighbouring lanes, so that four lanes fill a 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def opaque_zero(count):
    """A zero that the compiler cannot see through. Indexing by it keeps addresses from being hoisted, and spilled."""
    return count >> 31


@gluon.jit
def opaque(turn):
    """The same number. In a pipeline of three, each address made from it would get a counter of its own, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [turn], gl.int32, True, 1)


@gluon.constexpr_function
def tile_layout(columns, bits=16):
    """Shared memory that TMA can write and the tensor cores can read."""
    row_bytes = columns * bits // 8
    return gl.NVMMASharedLayout(min(128, row_bytes) if row_bytes >= 32 else 0, bits)


@gluon.constexpr_function
def plain_layout(rank):
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.constexpr_function
def _rescale_code(count):
    """Operands: `count` results, the same registers as inputs, and their factors, which repeat after four."""
    tests = "".join(f"setp.neu.or.f32 any, ${2 * count + index}, 1.0, any; " for index in range(4))
    products = "".join(f"mul.f32 ${index}, ${index}, ${2 * count + index}; " for index in range(count))
    skip = "vote.sync.any.pred any, any, -1; @!any bra.uni done;"
    return f"{{ .reg .pred any; setp.ne.b32 any, 0, 0; {tests} {skip} {products} done: }}"


@gluon.constexpr_function
def _rescale_constraints(count):
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def rescale_rows(product, factors):
    """product [64, columns] × factors [64]. A warp whose factors are all 1 skips it, which Gluon cannot express."""
    COUNT: gl.constexpr = product.shape[1] // 2
    operands = [product, factors[:, None]]
    return gl.inline_asm_elementwise(
        _rescale_code(COUNT), _rescale_constraints(COUNT), operands, gl.float32, False, COUNT
    )


@gluon.jit
def upcast(values):
    """To fp32. The compiler would spend three instructions on two bf16 values."""
    if values.dtype == gl.bfloat16:
        asm: gl.constexpr = "{ .reg .b32 low; shl.b32 low, $2, 16; and.b32 $1, $2, 0xffff0000; mov.b32 $0, low; }"
        return gl.inline_asm_elementwise(asm, "=r,=r,r", [values], gl.float32, True, 2)
    else:
        return values.to(gl.float32)
