"""Multi-head latent attention at decode time, and the cache that it reads."""

from fusewright.mla.api import decode, decode_ragged
from fusewright.mla.cache import LatentCache
from fusewright.mla.merging.api import merge
from fusewright.mla.rows.api import append, gather, rope_append

__all__ = ["LatentCache", "append", "decode", "decode_ragged", "gather", "merge", "rope_append"]
