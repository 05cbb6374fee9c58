"""Random cases, each of which follows from its name and a seed.

Compiling takes far longer than running, so a family draws what its kernels are compiled for (widths, dtypes, flags)
from a small pool, and everything else freely.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fusewright.harness import layouts
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import INTERPRETER, Target


class Dice(random.Random):
    target: Target

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, least: int, most: int) -> int:
        """Spread evenly in magnitude, and often at or beside a multiple of a tile. The interpreter gets small ones."""
        most = max(least, most // 4) if self.target == INTERPRETER else most
        size = int(math.exp(self.uniform(math.log(least + 1), math.log(most + 2)))) - 1
        if size > 8 and self.chance(0.4):
            tile = self.choice([tile for tile in (8, 16, 32, 64, 128) if tile < size])
            size = round(size / tile) * tile + self.choice((-1, 0, 1))
        return min(max(size, least), most)

    def layout(self) -> str:
        return self.choice(layouts.ALIGNED + layouts.UNALIGNED)


@dataclass(frozen=True)
class Drawn:
    """Gives a case values of its own, which others of its shape do not share."""

    build: Callable[[Inputs], Trial]
    seed: int = field(repr=False)

    def __call__(self, inputs: Inputs) -> Trial:
        return self.build(Inputs(inputs.device, self.seed))


def draw(make: Callable[[Dice, str], CheckCase], count: int, target: Target, seed: int) -> list[CheckCase]:
    """`make` takes the dice and the case's name."""
    cases = []
    for number in range(count):
        dice = Dice(f"{make.__module__} {seed} {number}")
        dice.target = target
        case = make(dice, f"drawn/{number}")
        cases.append(replace(case, build=Drawn(case.build, dice.getrandbits(32))))
    return cases
