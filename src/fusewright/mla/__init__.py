"""Multi-head latent attention at decode time, and the cache that it reads."""

from fusewright.mla.api import decode, decode_ragged
from fusewright.mla.cache import LatentCache

__all__ = ["LatentCache", "decode", "decode_ragged"]
