"""Attention under interval masks (FlashMask), forward and backward, and decoding from a KV cache."""

from fusewright.attention import masks
from fusewright.attention.append.api import append
from fusewright.attention.decode.api import decode
from fusewright.attention.flash.api import attention
from fusewright.attention.masks.interval import IntervalMask

__all__ = ["IntervalMask", "append", "attention", "decode", "masks"]
