"""The order in which PyTorch's int4 kernel reads an affine weight. It is never stored, and depends on the CPU.

The kernel multiplies by (nibble − 8) × scale + zero, with factors in bf16. Rows are padded to whole blocks.

`codes` is uint8 [experts, blocks, depth, block / 2], followed by one axis of size 1 for each bit of a code, since the
size alone would not tell the width. A byte holds two rows' nibbles. Up to 4 bits, the depth is the number of columns.
Wider codes double it: all the high nibbles come first and then the low ones, so one call multiplies by both.

`factors` is [experts, slabs, groups, padded rows, 4 bytes] in the dtype of the weight's scales, whatever a slab holds:

    0       the kernel's scale and zero
    1       for wide codes, those of the low nibbles; otherwise, in fp32, what rounding took from the zero
    2 on    the weight's own scale and bias, which take two slabs in fp32
    last    for 8-bit codes, whose two zeros are large and cancel: in fp32, what rounding took from both

If slab 0 is accurate alone, and gives back the weight's own factors bit for bit, it is the only one. That is usual for
bf16 up to 4 bits.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusewright.formats import affine
from fusewright.moe import layout
from fusewright.runtime import checks, internals
from fusewright.runtime.sizes import ceil_div

MAX_ZERO_ERROR = 2**-9  # of a group's smallest value, for its rounded zero to need no correction
MIN_CORRECTION = 2**-16  # likewise; a smaller error is lost in the kernel's sums, so correcting it would put one in


def holds(codes: Tensor) -> bool:
    return codes.dtype == torch.uint8


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether weights on this device, with scales of this dtype, are best kept in this order."""
    return device.type == "cpu" and dtype != torch.uint8 and internals.int4_kernel() is not None


def bits_of(codes: Tensor) -> int:
    return codes.dim() - 4


def _kernel() -> internals.Int4Kernel:
    if (kernel := internals.int4_kernel()) is None:
        raise ValueError("the codes are in the order of another CPU; accepted: weights from a state dict or a pickle")
    return kernel


def _offset(bits: int) -> int:
    """Added to each code. Where there is room, it puts code 0 at the kernel's zero, which is then the bias itself."""
    return 8 if bits < 4 else 128 if 4 < bits < 8 else 0


def _centre(bits: int) -> int:
    """The code whose nibbles are 8."""
    return (0x88 if bits > 4 else 8) - _offset(bits)


def _nibbles(rows: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Of a block's rows along `axis`: those that lie in the low halves of its bytes, and those in the high halves."""
    if _kernel().pairs_neighbours:
        return rows.unflatten(axis, (-1, 2)).unbind(axis + 1)
    return rows.chunk(2, axis)


def _joined(nibbles: Tensor, bits: int) -> Tensor:
    """uint8 [..., depth] to codes [..., columns]."""
    if bits > 4:
        high, low = nibbles.chunk(2, -1)
        nibbles = torch.add(low, high, alpha=16)
    return nibbles - _offset(bits) if _offset(bits) else nibbles


def _arrange_codes(plain: Tensor, bits: int, out: Tensor) -> None:
    """uint8 [experts, rows, columns] into `out` [experts, blocks, depth, block / 2]."""
    block = 2 * out.shape[3]
    if missing := -plain.shape[1] % block:
        plain = torch.nn.functional.pad(plain, (0, 0, 0, missing))
    plain = plain + _offset(bits) if _offset(bits) else plain
    nibbles = torch.cat([plain >> 4, plain & 15], 2) if bits > 4 else plain
    low, high = _nibbles(nibbles.unflatten(1, (-1, block)), 2)
    out.copy_(torch.add(low, high, alpha=16).mT)


def _plain_codes(codes: Tensor) -> Tensor:
    """`codes` to uint8 [experts, padded rows, columns]."""
    pairs = codes.flatten(3).mT.contiguous()
    nibbles = pairs.new_empty(*pairs.shape[:2], 2 * pairs.shape[2], pairs.shape[3])
    low, high = _nibbles(nibbles, 2)
    torch.bitwise_and(pairs, 15, out=low)
    torch.bitwise_right_shift(pairs, 4, out=high)
    return _joined(nibbles.flatten(1, 2), bits_of(codes))


def _for_kernel(own: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Factors [..., 2] to a scale and a zero in bf16, what rounding took from the zero, and the smallest value.

    A scale that bf16 lacks is rounded about the value 0, even if that lies between two codes. The whole group then
    changes by one ratio. About any other point it would also shift, and shifts add up over an x whose mean is not 0.
    """
    scales, biases = own.float().unbind(-1)
    pivot = (-biases / scales).nan_to_num_(nan=0.0).clamp_(0, 2**bits - 1)
    rounded = scales.bfloat16()
    zeros = biases + _centre(bits) * rounded.float() + pivot * (scales - rounded)
    return rounded, zeros.bfloat16(), zeros - zeros.bfloat16(), biases + pivot.round_() * scales


def _recovered(pairs: Tensor, bits: int) -> Tensor:
    """The weight's own factors, from the only slab."""
    (scales, zeros), own = pairs.unbind(-1), pairs.clone(memory_format=torch.contiguous_format)
    own[..., 1] = zeros - _centre(bits) * scales.float()
    return own


def _only_slab(own: Tensor, bits: int) -> Tensor | None:
    if own.dtype != torch.bfloat16 or bits > 4:
        return None
    scales, zeros, lost, smallest = _for_kernel(own, bits)
    pairs = torch.stack([scales, zeros], -1)
    is_accurate = bool((lost.abs_() <= MAX_ZERO_ERROR * smallest.abs_()).all())
    is_whole = is_accurate and torch.equal(_recovered(pairs, bits).view(torch.int16), own.view(torch.int16))
    return pairs if is_whole else None


def _slabs(dtype: torch.dtype, bits: int) -> int:
    """Where slab 0 is not the only one."""
    return 2 + dtype.itemsize // 2 + (bits == 8)


def correction_slab(codes: Tensor, factors: Tensor) -> int | None:
    """The one that holds what rounding took from the zeros, if any does."""
    bits, slabs = bits_of(codes), factors.shape[1]
    return slabs - 1 if bits == 8 else 1 if bits <= 4 and slabs > 1 else None


def _arrange_factors(own: Tensor, bits: int) -> Tensor:
    """[experts, groups, padded rows, 2] to `factors`."""
    experts, groups, rows, _ = own.shape
    pieces = [
        (some, slice(None), within) for (some, within), _ in layout.chunks(experts, rows, 8 * groups, 1, own.device)
    ]
    factors = own.new_empty(experts, 1, groups, rows, 2)
    for piece in pieces:
        if (pairs := _only_slab(own[piece], bits)) is None:
            break
        factors[:, 0][piece] = pairs
    else:
        return factors

    factors = own.new_empty(experts, _slabs(own.dtype, bits), groups, rows, 4 // own.itemsize)
    first, second = factors.view(torch.bfloat16)[:, :2].unbind(1)
    factors[:, 2 : 2 + own.itemsize // 2] = own.unflatten(3, (-1, factors.shape[4])).movedim(3, 1)
    for piece in pieces:
        scales, zeros, lost, smallest = _for_kernel(own[piece], bits)
        lost.masked_fill_(lost.abs() < MIN_CORRECTION * smallest.abs_(), 0)
        first[piece] = torch.stack([16 * scales if bits > 4 else scales, zeros], -1)
        if bits > 4:
            second[piece] = torch.stack([scales, lost.bfloat16()], -1)
            lost = lost - lost.bfloat16()
        if bits <= 4 or bits == 8:
            factors.view(torch.float32)[:, 1 if bits <= 4 else -1][piece] = lost[..., None]
    return factors


def build(
    experts: int, rows: int, columns: int, bits: int, group_size: int, dtype: torch.dtype, device: torch.device,
    read: Callable[[tuple[slice, ...]], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Codes and factors, from what `read` gives for each piece of [experts, rows]."""
    block = _kernel().block
    blocks, depth = ceil_div(rows, block), columns * ceil_div(bits, 4)
    codes = torch.empty((experts, blocks, depth, block // 2, *[1] * bits), dtype=torch.uint8, device=device)
    own = torch.zeros((experts, columns // group_size, blocks * block, 2), dtype=dtype, device=device)
    for piece, (some, _, some_blocks) in layout.chunks(experts, rows, columns, block, device):
        some_codes, some_factors = read(piece)
        _arrange_codes(some_codes, bits, codes.flatten(3)[some, some_blocks])
        own[:, :, :rows].transpose(1, 2)[piece] = some_factors
    return codes, _arrange_factors(own, bits)


def _plain_factors(factors: Tensor, bits: int, index: tuple[slice | Tensor, ...]) -> Tensor:
    """[experts, rows, groups, 2], at an index into [experts, groups, padded rows]."""
    if factors.shape[1] == 1:
        return _recovered(factors[:, 0][index], bits).transpose(1, 2)
    return factors[:, 2 : 2 + factors.itemsize // 2].movedim(1, 3)[index].flatten(3).transpose(1, 2)


def read(codes: Tensor, factors: Tensor, experts: slice, rows: slice) -> tuple[Tensor, Tensor]:
    """Plain codes [experts, rows, columns] and factors [experts, rows, groups, 2]. `rows` must have both its ends."""
    block = 2 * codes.shape[3]
    first, skipped = divmod(rows.start, block)
    plain = _plain_codes(codes[experts, first : ceil_div(rows.stop, block)])
    own = _plain_factors(factors, bits_of(codes), (experts, slice(None), rows))
    return plain[:, skipped : skipped + own.shape[1]], own


def select(codes: Tensor, factors: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and factors of these blocks of rows."""
    return codes[:, blocks], factors.unflatten(3, (codes.shape[1], -1))[:, :, :, blocks].flatten(3, 4)


@functools.cache
def _places() -> tuple[Tensor, Tensor]:
    """For each row of a block: its byte, and its shift within that."""
    with torch.inference_mode(False):
        places = torch.empty(2, _kernel().block, dtype=torch.int64, device="cpu")
        for half, rows in enumerate(_nibbles(places, 1)):
            rows[0], rows[1] = torch.arange(rows.shape[1], device="cpu"), 4 * half
        return places[0], places[1, :, None].to(torch.uint8)


def gather(codes: Tensor, factors: Tensor, rows: Tensor) -> Tensor:
    """The first expert's values at these rows, in fp32."""
    (places, shifts), block, bits = _places(), 2 * codes.shape[3], bits_of(codes)
    within = rows % block
    nibbles = codes.flatten(3)[0, rows // block, :, places[within]] >> shifts[within] & 15
    scales, biases = _plain_factors(factors, bits, (slice(0, 1), slice(None), rows))[0].unbind(-1)
    return affine.decode(_joined(nibbles, bits), scales, biases)


def check_storage(name: str, codes: Tensor, factors: Tensor, experts: int, rows: int, columns: int) -> None:
    block, bits = _kernel().block, bits_of(codes)
    blocks = ceil_div(rows, block)
    checks.option(f"{name}.bits", bits, affine.BITS)
    checks.shape(f"{name}.codes", codes, experts, blocks, columns * ceil_div(bits, 4), block // 2, *[1] * bits)
    checks.dtype(f"{name}.factors", factors, checks.FLOAT_DTYPES)
    is_only = factors.dim() > 1 and factors.shape[1] == 1 and factors.dtype == torch.bfloat16 and bits <= 4
    slabs = 1 if is_only else _slabs(factors.dtype, bits)
    checks.shape(f"{name}.factors", factors, experts, slabs, "groups", blocks * block, 4 // factors.itemsize)
    if not any(factors.shape[2] * size == columns for size in affine.GROUP_SIZES):
        raise ValueError(f"{name}.factors has {factors.shape[2]} groups; accepted: {columns} columns over a group size")
