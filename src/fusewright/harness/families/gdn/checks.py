"""The gated delta net's check cases."""

from dataclasses import replace

from fusewright.harness.cases import CheckCase
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.layers import Conv, Norm
from fusewright.harness.families.gdn.problems import FP16, FP32
from fusewright.harness.families.gdn.steps import Recurrent, Step
from fusewright.runtime.target import Target

Problem = Chunk | Recurrent | Conv | Norm
LENGTHS = 0, 1, 2, 63, 65

_PROBLEMS: dict[str, Problem] = {
    "chunk/gradient": Chunk(150, training=True),
    "chunk/packed": Chunk(3, lengths=LENGTHS, heads=3, fused=True, states=True, training=True, layout="padded"),
    "chunk/repeated-key": Chunk(130, kind="repeated-key", training=True),
    "chunk/strong-decay": Chunk(130, kind="strong-decay", training=True),
    "chunk/96x192": Chunk(70, 2, heads=1, key_dim=96, value_dim=192, dtype=FP16, states=True),
    "recurrent/one-token": Recurrent(3, key_heads=2, heads=4),
    "recurrent/96x192": Recurrent(2, 8, 1, 3, 96, 192, FP16, "none", "spread", l2norm=False),
    "step/one-token": Step(3, key_heads=2, heads=4),
    "step/interleaved": Step(4, 2, 2, 6, interleaved=True, extras=True, layout="sliced"),
    "step/four-tokens": Step(4, 4, 2, 4, 24, 40, FP16, "none", "shifted", taps=3, extras=True),
    "conv/gradient": Conv(70, 2, training=True),
    "conv/packed": Conv(2, lengths=LENGTHS, channels=(3, 32), bias=True, states=True, training=True),
    "conv/fp32": Conv(5, 2, channels=(37,), taps=2, dtype=FP32, activation=None, states=True, layout="shifted"),
    "gated_norm/gradient": Norm((9, 3, 128), training=True),
    "gated_norm/gate-alone": Norm((5, 2, 3, 40), FP16, "sigmoid", weight=False, training=True, layout="transposed"),
}
CHECKS = [problem.case(name) for name, problem in _PROBLEMS.items()]


def configs(target: Target) -> list[CheckCase]:
    """Real ratios of heads, batches that do and do not fill the GPU, and sequences long enough to be split."""
    found: dict[str, Problem] = {}
    for group in 1, 2, 3, 4, 8:
        for batch in 2, target.num_sms + 1:
            found[f"step/{group}-heads/{batch}"] = Step(batch, heads=group)
        found[f"chunk/{group}-heads"] = Chunk(200, 2, key_heads=2, heads=2 * group, fused=True, training=True)
    long = Chunk(8 * target.num_sms * 4, states=True, training=True)
    for kind in "usual", "no-decay":
        found[f"chunk/long/{kind}"] = replace(long, kind=kind)
    found["chunk/long/packed"] = replace(long, tokens=0, lengths=(long.tokens, 0, 70, 900))
    found["chunk/many"] = Chunk(130, target.num_sms // 2, dtype=FP16, states=True, training=True)
    for key_dim, value_dim in (16, 16), (64, 64), (96, 192), (256, 256):
        dims = f"{key_dim}x{value_dim}"
        found[f"chunk/{dims}"] = Chunk(200, key_dim=key_dim, value_dim=value_dim, states=True, training=True)
        found[f"recurrent/{dims}"] = Recurrent(3, 2, key_dim=key_dim, value_dim=value_dim)
        found[f"step/{dims}"] = Step(3, 2, key_dim=key_dim, value_dim=value_dim)
    for taps in 2, 3, 8:
        found[f"conv/{taps}-taps"] = Conv(150, 2, channels=(1100,), taps=taps, bias=True, states=True, training=True)
    for width in 8, 192, 2048, 4096, 8192:
        found[f"gated_norm/{width}"] = Norm((70, width), training=True)
    return [problem.case(f"config/{name}") for name, problem in found.items()]
