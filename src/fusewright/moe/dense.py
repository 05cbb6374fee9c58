"""Expert layers on a CPU for tables [E, N, K] that are not packed. Gradients flow to every tensor but the ids.

Each chosen expert multiplies its run of rows where it lies, so no matrix is copied. The ids are read on the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.moe.gemm.reference import activate
from fusewright.moe.runs import Runs


def _chosen(table: Tensor, runs: Runs) -> Sequence[Tensor]:
    """The backward of an index would fill a whole table of zeros for each expert."""
    parts = table.unbind() if table.requires_grad and torch.is_grad_enabled() else table
    return [parts[expert] for expert in runs.experts]


def _times(rows: Tensor, table: Tensor, bias: Tensor | None, runs: Runs) -> Tensor:
    if not runs.experts:
        return functional.linear(rows, table[0], None if bias is None else bias[0])
    biases = [None] * len(runs.experts) if bias is None else _chosen(bias, runs)
    return torch.cat(list(map(functional.linear, runs.split(rows), _chosen(table, runs), biases)))


def indexed_linear(x: Tensor, weight: Tensor, expert_ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `moe.indexed_linear`: x [P, K] and ids [P] give [P, N]."""
    runs = Runs(expert_ids, len(weight))
    return runs.scatter(_times(runs.gather(x), weight, bias, runs))


def experts(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor, activation: str = "silu",
    biases: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:  # fmt: skip
    """As `moe.experts`: x [T, H], and ids and weights [T, k], give [T, H]. `biases` are gate's, up's and down's."""
    runs = Runs(expert_ids, len(gate))
    rows = runs.gather(x)
    inner = activate(_times(rows, gate, biases[0], runs), _times(rows, up, biases[1], runs), activation)
    return runs.reduce(_times(inner, down, biases[2], runs), weights).to(x.dtype)
