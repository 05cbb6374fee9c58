"""On a CPU: a call's (token, expert) pairs, sorted so that each expert multiplies one run of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Runs:
    """Reads ids [tokens] or [tokens, k]. A pair whose id is outside the table is in no run.

    Attributes:
        experts, counts: each run's expert, and its number of rows.
    """

    def __init__(self, ids: Tensor, experts: int) -> None:
        self._tokens, self._top_k = ids.shape[0], ids.shape[1] if ids.dim() == 2 else 1
        runs: dict[int, list[int]] = {}
        for pair, expert in enumerate(ids.flatten().tolist()):
            if 0 <= expert < experts:
                runs.setdefault(expert, []).append(pair)
        self.experts, self.counts = list(runs), list(map(len, runs.values()))
        order = [pair for run in runs.values() for pair in run]
        is_unmoved = order == list(range(ids.numel()))  # as for one token
        self._order = None if is_unmoved else torch.tensor(order, dtype=torch.int64, device="cpu")

    def gather(self, x: Tensor) -> Tensor:
        """Contiguous rows [pairs in runs, K] from x [tokens, K], or just its one row if that is every run."""
        if self._tokens == 1 and len(self.experts) == self._top_k:
            return x.contiguous()
        if self._order is not None:
            return x.index_select(0, self._order // max(self._top_k, 1))
        return x.repeat_interleave(self._top_k, 0)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        if len(self.counts) == 1 or rows.shape[0] == 1:
            return [rows] * len(self.counts)
        return rows.split_with_sizes(self.counts)

    def scatter(self, rows: Tensor) -> Tensor:
        """[pairs, N] in the order of the ids, with zeros for the pairs in no run."""
        if self._order is None:
            return rows
        return rows.new_zeros(self._tokens * self._top_k, rows.shape[1]).index_copy_(0, self._order, rows)

    def reduce(self, rows: Tensor, weights: Tensor) -> Tensor:
        """fp32 [tokens, N]: each token's rows times its `weights` [tokens, k], added up in the order of its ids."""
        weights = weights.float().reshape(-1, 1)
        parts = self.scatter(rows * (weights if self._order is None else weights[self._order]))
        return parts if self._top_k == 1 else parts.view(self._tokens, self._top_k, rows.shape[1]).sum(1)
