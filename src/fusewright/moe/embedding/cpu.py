"""The embedding look-up on a CPU, which unpacks only the rows that are asked for."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fusewright.moe import cpu_layout, layout
from fusewright.moe.embedding.api import EmbeddingCall


def unsupported(call: EmbeddingCall) -> str | None:
    return None if cpu_layout.holds(call.codes) else "the weight is not in the int4 kernel's order"


def _look_up(call: EmbeddingCall) -> Sequence[Tensor]:
    out = call.ids.new_empty((*call.ids.shape, call.columns), dtype=call.dtype)
    ids, rows, step = call.ids.flatten(), out.view(-1, call.columns), max(layout.CPU_CHUNK // call.columns, 1)
    for first in range(0, len(ids), step):
        rows[first : first + step] = cpu_layout.gather(call.codes, call.factors, ids[first : first + step])
    return (out,)


def build(call: EmbeddingCall) -> Callable[[EmbeddingCall], Sequence[Tensor]]:
    return _look_up
