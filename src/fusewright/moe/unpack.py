"""Triton device functions that read the order described in `layout`. Importing this needs Triton."""

import triton
import triton.language as tl

from fusewright.formats.device import decode_e2m1, decode_e8m0


@triton.jit
def load_codes(places, present, BITS: tl.constexpr):
    """`places` [A, B] points into the first of BITS words. Returns int32 [A, B, octet 8, lower 2, member 2]."""
    WHOLE: tl.constexpr = 16 // BITS
    SPARE: tl.constexpr = 16 % BITS
    words = ()
    for word in tl.static_range(BITS):
        words += (tl.load(places + 64 * word, present, other=0),)

    # A pair may have other bits above its members until the mask at the end.
    pairs = ()
    for pair in tl.static_range(BITS * WHOLE):
        pairs += (words[pair // WHOLE] >> (pair % WHOLE * BITS),)
    for pair in tl.static_range(SPARE):
        gathered = 0
        for word in tl.static_range(pair * BITS // SPARE, ((pair + 1) * BITS - 1) // SPARE + 1):
            top = (words[word] >> (16 - SPARE)) & (((1 << SPARE) - 1) * 0x10001)
            if word * SPARE >= pair * BITS:
                gathered |= top << (word * SPARE - pair * BITS)
            else:
                gathered |= top >> (pair * BITS - word * SPARE)
        pairs += (gathered,)

    # A joined axis stays within a thread, so every shift above is by a constant.
    for level in tl.static_range(4):
        joined = ()
        for index in tl.static_range(8 >> level):
            joined += (tl.join(pairs[index], pairs[index + (8 >> level)]),)
        pairs = joined
    codes = tl.join(pairs[0], pairs[0] >> 16) & ((1 << BITS) - 1)
    return tl.reshape(codes, [places.shape[0], places.shape[1], 8, 2, 2])


@triton.jit
def dequantize(codes, factors, entries, present):
    """codes [rows, 128] to fp32. `entries` [rows, groups] numbers each group's factors."""
    groups = tl.reshape(codes, [codes.shape[0], entries.shape[1], 128 // entries.shape[1]])
    if factors.dtype.element_ty == tl.uint8:
        weights = decode_e2m1(groups) * decode_e8m0(tl.load(factors + entries, present, other=0))[:, :, None]
    else:
        scales = tl.load(factors + 2 * entries, present, other=0.0).to(tl.float32)
        biases = tl.load(factors + 2 * entries + 1, present, other=0.0).to(tl.float32)
        # Placing a code in the significand of 2^23 is quicker than a conversion.
        exact = (groups | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        weights = exact * scales[:, :, None] + biases[:, :, None]
    return tl.reshape(weights, codes.shape)


@triton.jit
def load_tiles(codes, factors, first, left, TILES: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr):
    """fp32 [16 * TILES, 128], from tile `first` (int64) of the whole table on. Zeros after `left` tiles."""
    GROUPS: tl.constexpr = 128 // GROUP
    tiles = tl.arange(0, TILES)[:, None]
    places = codes + first * (64 * BITS) + (tiles * (64 * BITS) + tl.arange(0, 64)[None, :])
    unpacked = tl.reshape(load_codes(places, tiles < left, BITS), [TILES, 8, 4, 2, 8, 2, 2])
    unpacked = tl.reshape(tl.permute(unpacked, [0, 5, 1, 3, 4, 2, 6]), [16 * TILES, 128])

    rows = tl.arange(0, 16 * TILES)[:, None]
    entries = ((rows // 16 * 8 + rows % 8) * GROUPS + tl.arange(0, GROUPS)[None, :]) * 2 + rows // 8 % 2
    return dequantize(unpacked, factors, first * (16 * GROUPS) + entries, rows < 16 * left)
