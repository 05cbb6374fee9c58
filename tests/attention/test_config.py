import itertools

import pytest

from fusewright.attention.flash.ampere import config as ampere
from fusewright.attention.flash.config import Shape
from fusewright.attention.flash.hopper import config
from fusewright.harness.families.attention import checks
from fusewright.runtime.target import SM_80, SM_86, SM_90


def backward(*sizes, masked=False, capped=False, deterministic=True):
    return config.for_shape(Shape(*sizes, masked, capped, deterministic, backward=True), SM_90)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_workspace_is_capped_at_every_length(dim):
    for length, group in itertools.product([1, 1000, 8192, 9000, 16_384, 16_385, 2**19], [1, 8]):
        chosen = backward(4, 16, 16 // group, length, length, dim, dim)
        rows = group // chosen.kv_copies * length
        copied = 4 * 16 // group * length * 8 * dim * chosen.kv_copies * (chosen.kv_copies > 1)
        assert chosen.workspace_bytes + copied <= 512 * 2**20
        assert chosen.workspace_bytes == 0 or chosen.workspace_bytes >= 2 * chosen.stored_heads * rows * length


@pytest.mark.parametrize(
    "batch, heads, kv_heads, length, copies",
    [(4, 32, 8, 8192, 1), (1, 14, 2, 8192, 7), (1, 32, 4, 8192, 2), (1, 8, 1, 99, 1), (4, 71, 1, 8192, 1)],
)
def test_kv_heads_are_copied_only_to_fill_the_gpu(batch, heads, kv_heads, length, copies):
    assert backward(batch, heads, kv_heads, length, length, 64, 64).kv_copies == copies


@pytest.mark.parametrize("target", [SM_80, SM_86, SM_90], ids=str)
def test_the_configs_reach_every_ampere_tiling(target):
    reached = set()
    for case in (check.build for check in checks.configs(target)):
        sizes = case.batch, case.heads, case.kv_heads, case.queries, case.keys, case.dim, case.value_dim
        for is_backward in False, True:
            shape = Shape(*sizes, bool(case.mask), bool(case.soft_cap), case.deterministic, is_backward)
            reached |= {(max(case.dim, case.value_dim), each) for each in ampere.for_shape(shape, target).tilings}
    for width, tilings in ampere.TILINGS.items():
        forward = tilings.forward if target == SM_86 else tilings.roomy_forward
        assert {
            (width, each) for each in (forward, tilings.dkv, tilings.dkv._replace(fused=True), tilings.dq)
        } <= reached


def test_the_configs_reach_every_hopper_tiling():
    reached = set()
    for case in (check.build for check in checks.configs(SM_90)):
        sizes = case.batch, case.heads, case.kv_heads, case.queries, case.keys, case.dim, case.value_dim
        chosen = backward(*sizes, masked=bool(case.mask), capped=bool(case.soft_cap), deterministic=case.deterministic)
        reached |= {(chosen.width, tiling) for tiling in chosen.tilings}
    for (width, _), (_, *backwards) in config.TILINGS.items():
        assert {(width, tiling) for tilings in backwards for tiling in tilings} <= reached
    assert (64, config.CAPPED_D128) in reached
