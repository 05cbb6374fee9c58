"""Models whose experts are divided between ranks. Each function also takes the case of a single process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from fusewright.distributed import ShardedExperts, agreement
from fusewright.distributed.ranks import Ranks


def ranks_among(modules: Iterable[nn.Module]) -> Ranks | None:
    return next((module.ranks for module in modules if isinstance(module, ShardedExperts)), None)


def ranks_of(model: nn.Module) -> Ranks | None:
    return ranks_among(model.modules())


def together(ranks: Ranks | None, operator: str) -> AbstractContextManager[agreement.Facts]:
    """`agreement.set_up`."""
    return nullcontext({}) if ranks is None else agreement.set_up(ranks, operator)


def led_by_first(ranks: Ranks | None, choose: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """All ranks take the first one's tokens. So they need no common seed, and no rounding can part them."""
    return choose if ranks is None else lambda logits: ranks.follow_(choose(logits).contiguous())
