"""The configs of a thorough check against what each `choose` returns over a wide sweep of shapes."""

import itertools
import random

import pytest
import torch

from fusewright.attention.flash.config import Shape
from fusewright.attention.flash.hopper import config as attention_hopper
from fusewright.attention.flash.portable import config as attention_portable
from fusewright.attention.merge.api import Merge
from fusewright.harness.families import FAMILIES
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.mla import cache_cases, decode_checks
from fusewright.harness.families.moe import tilings
from fusewright.harness.families.moe.checks import FORMATS
from fusewright.harness.families.moe.trials import Layer, Product
from fusewright.mla.append.portable import config as rows
from fusewright.mla.decode import ampere as decode_ampere
from fusewright.mla.decode import hopper as decode_hopper
from fusewright.mla.decode import nvidia as decode_nvidia
from fusewright.mla.decode import portable as decode_portable
from fusewright.rope import config as rope
from fusewright.runtime.target import SM_90


def builds(family, kind):
    cases = [*FAMILIES[family].checks, *FAMILIES[family].configs(SM_90)]
    return [case.build for case in cases if isinstance(case.build, kind) and not case.variant]


@pytest.mark.parametrize("backend", [decode_hopper, decode_ampere, decode_portable], ids=lambda each: each.__name__)
def test_decode(backend):
    def tilings_of(cases):
        return {(c.storage, c.latent_dim, c.rope_dim, c.tiling(SM_90, backend)) for c in cases}

    kinds = itertools.product(decode_checks.STORAGE, decode_nvidia.WIDTHS, range(1, 70), [torch.bfloat16, torch.half])
    swept = [decode_checks.Decode(s, "paged", heads, 1, *width, q_dtype=q) for s, width, heads, q in kinds]
    assert tilings_of(swept) <= tilings_of(builds("mla", decode_checks.Decode))


def test_cache_rows():
    cases, tokens = builds("mla", cache_cases.Rows), [1, 132, 133, 2112, 2113, 10**6]
    for operator in "append", "gather":
        reached = {rows.choose_rows(c.tokens, c.latent_dim, SM_90) for c in cases if c.operator == operator}
        assert {rows.choose_rows(count, width, SM_90) for count in tokens for width in range(1, 1025)} == reached
    reached = {rows.choose_step(c.tokens, c.heads, c.rope_dim, SM_90) for c in cases if c.operator == "rope_append"}
    steps = itertools.product(tokens, range(1, 257, 5), range(16, 257, 16))
    assert {rows.choose_step(*step, SM_90) for step in steps} == reached


def test_merge():
    portable = pytest.importorskip("fusewright.attention.merge.portable", exc_type=ImportError)

    def configs(widths):
        return {portable.choose(Merge([torch.empty(width, device="meta")], [], False), SM_90) for width in widths}

    assert configs(range(1, 5000)) == configs(c.width for c in builds("mla", cache_cases.Merge))


def test_rope():
    chosen = {rope.choose([(lanes, count)], SM_90) for lanes in range(1, 3000) for count in (1, 2)}
    names = {case.name for case in FAMILIES["rope"].configs(SM_90)}
    assert {f"config/{each.rows}-rows/{each.warps}-warps" for each in chosen} == names


def test_experts():
    dice, swept = random.Random(0), []

    def size(most, unit=1):
        return unit * int((most / unit) ** dice.random())

    for _ in range(15_000):
        format = dice.choice(FORMATS)._replace(**dice.choice([{}, {}, {"dtype": torch.float32}]))
        tokens, sides = size(20_000), (size(30_000, 128), size(30_000, 128))
        swept.append(Layer((format,) * 3, tokens, dice.choice([None, size(33)]), size(600), *sides))
        swept.append(Product(format, tokens, dice.choice([0, size(600)]), *sides))
    cases = [build for build in builds("moe", Layer | Product) if build.dtype != torch.float32]
    chosen, reached = ({use for build in each for use in tilings.uses(build, SM_90)} for each in (swept, cases))
    assert chosen - reached == set()


@pytest.mark.parametrize("backend", [attention_hopper, attention_portable], ids=["hopper", "portable"])
def test_attention(backend):
    def kernels(*fields):
        shape, hopper = Shape(*fields, backward=True), backend is attention_hopper
        forward, backward = (backend.for_shape(each, SM_90) for each in (shape._replace(backward=False), shape))
        rounds = hopper and 0 < backward.stored_heads < shape.batch * shape.kv_heads
        ways = {("copies", backward.kv_copies > 1), ("rounds", rounds)}
        return ways | {(hopper and each.width, tiling) for each in (forward, backward) for tiling in each.tilings}

    reached, chosen = set(), set()
    for c in builds("attention", Attention):
        sizes = c.batch, c.heads, c.kv_heads, c.queries, c.keys, c.dim, c.value_dim
        reached |= kernels(*sizes, bool(c.mask), bool(c.soft_cap), c.deterministic)
    dims, flags = [8, 64, 72, 128, 192, 256], [False, True]
    for length, group, *others in itertools.product([99, 4096, 2**17], [1, 8], dims, dims, flags, flags, flags):
        chosen |= kernels(4, 16, 16 // group, length, length, *others)
    assert chosen - reached == set()
