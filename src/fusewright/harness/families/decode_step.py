"""Cases for the small operators of `generate`'s decode step. They have no public names, so each gives its module."""

from collections.abc import Callable
from functools import partial

import torch

from fusewright.harness.accuracy import CHAIN, Expected
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.inputs import Inputs
from fusewright.mla.absorb import api as absorb
from fusewright.norm.add_rms import api as add_rms
from fusewright.norm.add_rms_linear import api as add_rms_linear
from fusewright.runtime.target import Target

HALF = torch.bfloat16


def _absorb(inputs: Inputs, tokens: int = 2) -> Trial:
    """From 17 tokens on, these sizes take tensor cores."""
    x, weight = inputs.with_outliers(tokens, 3, 600, dtype=HALF), inputs.normal(3, 72, 600, dtype=HALF)
    out = x.new_empty(tokens, 3, 80)[..., :72]
    return Trial(
        lambda: {"out": absorb.absorb(x, weight, out.fill_(torch.nan))},
        lambda: {"out": Expected(torch.einsum("thk,hnk->thn", x.double(), weight.double()), HALF)},
    )


def _add_rms(inputs: Inputs, tokens: int = 3) -> Trial:
    residual, update, extra = (inputs.with_outliers(tokens, 320, dtype=HALF) for _ in range(3))
    weight = inputs.normal(320, dtype=HALF)

    def call() -> dict[str, torch.Tensor]:
        total, out = add_rms.add_rms(residual, update, extra, weight, 1e-6, 0.22)
        return {"total": total, "out": out}

    def expect() -> dict[str, Expected]:
        total = (residual + (update + extra) * 0.22).double()
        out = torch.nn.functional.rms_norm(total, [320], weight.double(), 1e-6)
        return {"total": Expected(total, HALF), "out": Expected(out, HALF, CHAIN)}

    return Trial(call, expect)


def _add_rms_twice(inputs: Inputs, tokens: int = 3) -> Trial:
    """The update has a norm of its own, both norms multiply by 1 + w, and the sum is scaled."""
    residual, update = (inputs.with_outliers(tokens, 320, dtype=HALF) for _ in range(2))
    first, second, scale = (inputs.normal(size, dtype=HALF) for size in (320, 320, 1))

    def call() -> dict[str, torch.Tensor]:
        total, out = add_rms.add_rms(residual, update, None, second, 1e-6, offset=1.0, update_weight=first, scale=scale)
        return {"total": total, "out": out}

    def expect() -> dict[str, Expected]:
        total = (residual + torch.nn.functional.rms_norm(update.double(), [320], first.double() + 1, 1e-6)) * scale
        out = torch.nn.functional.rms_norm(total, [320], second.double() + 1, 1e-6)
        return {"total": Expected(total, HALF, CHAIN), "out": Expected(out, HALF, CHAIN)}

    return Trial(call, expect)


def _add_rms_linear(inputs: Inputs, tokens: int = 3) -> Trial:
    residual, update = (inputs.with_outliers(tokens, 320, dtype=HALF) for _ in range(2))
    weight, projection, bias = (inputs.normal(*shape, dtype=HALF) for shape in ([320], [37, 320], [37]))

    def call() -> dict[str, torch.Tensor]:
        found = add_rms_linear.add_rms_linear(residual, update, weight, projection, bias, 1e-6, 0.22, torch.float32)
        return dict(zip(("total", "out", "projected"), found, strict=True))

    def expect() -> dict[str, Expected]:
        total = (residual + update * 0.22).double()
        out = torch.nn.functional.rms_norm(total, [320], weight.double(), 1e-6)
        projected = Expected(out @ projection.double().T + bias, torch.float32, CHAIN)
        return {"total": Expected(total, HALF), "out": Expected(out, HALF, CHAIN), "projected": projected}

    return Trial(call, expect)


def _case(name: str, folder: str, build: Callable[[Inputs], Trial]) -> CheckCase:
    return CheckCase(name, f"{folder}.api.{folder.partition('.')[2]}", build)


MLA = [_case("absorb/gemv", "mla.absorb", _absorb), _case("absorb/gemm", "mla.absorb", partial(_absorb, tokens=17))]
NORM = [
    _case("add_rms/bf16", "norm.add_rms", _add_rms),
    _case("add_rms/twice", "norm.add_rms", _add_rms_twice),
    _case("add_rms_linear/bf16", "norm.add_rms_linear", _add_rms_linear),
]


def drawn(checks: list[CheckCase], target: Target, seed: int) -> list[CheckCase]:
    """These cases, with other numbers of tokens."""

    def make(dice: Dice, name: str) -> CheckCase:
        case = dice.choice(checks)
        build: Callable[..., Trial] = case.build
        return CheckCase(f"{name}/step", case.operator, partial(build, tokens=dice.size(1, 70)))

    return draw(make, 20, target, seed)
