"""Random cases for the gated delta net. Dims, dtypes and options are those of the check cases."""

from dataclasses import replace
from typing import Any

from fusewright.harness.cases import CheckCase
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.families.gdn.checks import CHECKS
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.layers import Norm
from fusewright.harness.families.gdn.steps import Recurrent
from fusewright.runtime.target import Target

MIN_CHUNKED = 32  # fewer tokens give the gates' gradients too few elements for a steady measure of their error


def _draw(dice: Dice, name: str) -> CheckCase:
    base: Any = dice.choice(CHECKS).build
    least = MIN_CHUNKED if isinstance(base, Chunk) else 1
    if isinstance(base, Recurrent):
        sizes: dict[str, Any] = dict(batch=dice.size(1, 40), tokens=1 if base.tokens == 1 else dice.randint(1, 8))
    elif isinstance(base, Norm):
        sizes = dict(shape=(dice.size(1, 700), *base.shape[1:]))
    elif base.lengths:
        lengths = [dice.size(least, 700), *(dice.size(0, 300) for _ in range(dice.size(0, 9)))]
        sizes = dict(tokens=dice.size(0, 70), lengths=tuple(dice.sample(lengths, len(lengths))))
    else:
        sizes = dict(batch=dice.size(1, 3), tokens=dice.size(least, 1500))
    return replace(base, **sizes, layout=dice.layout()).case(name)


def cases(target: Target, seed: int) -> list[CheckCase]:
    return draw(_draw, 150, target, seed)
