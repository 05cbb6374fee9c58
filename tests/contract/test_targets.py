"""Every operator plans for the GPU at hand, and not for an H100. tests/test_compile.py judges shared memory."""

import ast
import functools
import math
from pathlib import Path

import pytest
import torch

import fusewright
from fusewright import attention, rope
from fusewright.harness import cases
from fusewright.harness.families import FAMILIES
from fusewright.harness.inputs import BulkInputs
from fusewright.runtime import backends, dry_run, target
from fusewright.runtime.target import SM_80, SM_86, SM_90, SM_120

pytestmark = pytest.mark.skipif(not target.has_triton(), reason="needs Triton")

# Benchmarks, since only large shapes fill a GPU.
PATTERNS = {
    "mla": ["*/paged/4x8192", "*/paged/256x1024", "128-heads/bf16/*", "append/*/fp8"],
    "moe": ["qwen3-30b/4-bit/*", "route/*/1", "linear/*/1"],
    "rope": ["*/rotate/halves"],
    "attention": ["*ward/128/causal", "*ward/256/causal", "one-kv-head/backward", "decode/bf16/*"],
    "trimul": ["bf16/256", "training/384"],
    "pairformer": ["attention/training/384"],
}
LARGE = {
    f"{family}/{case.name}": case
    for family, patterns in PATTERNS.items()
    for case in cases.matching(FAMILIES[family].benchmarks, patterns, lambda case: case.name)
}
# For each GPU, the SMs of its relatives: an H20 and an H100 PCIe; an A30; an RTX 3060; an RTX 5070.
RELATIVES = {SM_90: (78, 114), SM_80: (56,), SM_86: (28,), SM_120: (48,)}
H100_WAVES = [waves * SM_90.num_sms for waves in range(1, 5)]


def plans(call, gpu):
    found = []
    with dry_run.reading(found.append, gpu, zeroed=False), fusewright.trace() as dispatches:
        call()
    return dispatches, [launch for plan in found for launch in plan.launches]


@functools.cache
def hollow_inputs():
    return BulkInputs(torch.device("cpu"), hollow=True)


@pytest.mark.parametrize("name", LARGE)
def test_fewer_sms_take_the_same_backend_and_no_h100s_grid(name):
    with fusewright.backend("reference"):
        call = LARGE[name].build(hollow_inputs()).ours.calls[0]
    for gpu, counts in RELATIVES.items():
        expected = plans(call, gpu)[0][-1].backend
        for num_sms in counts:
            dispatches, launches = plans(call, gpu._replace(num_sms=num_sms))
            assert dispatches[-1].backend == expected, (gpu, num_sms)
            assert [each.name for each in launches if math.prod(each.grid) in H100_WAVES] == [], (gpu, num_sms)


def test_only_the_table_of_targets_has_an_h100s_sizes():
    sizes, found = {SM_90.num_sms, SM_90.shared_bytes, SM_90.l2_bytes}, []
    for path in Path(fusewright.__file__).parent.rglob("*.py"):
        if path.name != "target.py" and "harness" not in path.parts:
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            found += [f"{path}:{n.lineno}" for n in nodes if isinstance(n, ast.Constant) and n.value in sizes]
    assert found == []


def test_one_token_keeps_its_expert_kernel_on_every_hopper_gpu():
    with fusewright.backend("reference"):
        call = LARGE["moe/qwen3-30b/4-bit/1"].build(hollow_inputs()).ours.calls[0]
    kernels = [plans(call, SM_90._replace(num_sms=num_sms))[0][-1].kernel for num_sms in (132, *RELATIVES[SM_90])]
    assert len(set(kernels)) == 1, kernels


def test_attention_keeps_fewer_heads_in_a_smaller_l2():
    q = torch.empty(1, 4096, 32, 128, dtype=torch.bfloat16)
    sections = {}
    for megabytes in 6, 72:
        gpu = SM_86._replace(l2_bytes=megabytes * 2**20)
        _, (launch,) = plans(lambda: attention.attention(q, q, q), gpu)
        sections[megabytes] = launch.arguments["section"]
    assert sections == {6: 1, 72: 17}  # a head's K and V take 2 MiB


def test_a_gpu_before_ampere_gets_an_error_or_the_reference():
    x, table, turing = torch.randn(2, 1, 8), torch.randn(4, 8), SM_86._replace(arch=75, shared_bytes=65_536)
    call = functools.partial(rope.rotate, x, torch.tensor([0, 3]), table, style="halves")
    with pytest.raises(backends.CannotServe, match=r"need sm_80 .* is sm_75.*FUSEWRIGHT_BACKEND=reference"):
        plans(call, turing)
    with fusewright.backend("reference"):
        assert plans(call, turing)[0][0].backend == "reference"


def test_posing_keeps_the_sms_and_takes_the_older_limits():
    posing = target.posing_as(SM_90, "sm_86")
    assert posing == SM_90._replace(arch=86, shared_bytes=SM_86.shared_bytes, real_arch=90)
    assert not posing.has_pdl and cases.backends_on(posing) == ("ampere", "portable")
    assert target.posing_as(SM_86, "sm_80").shared_bytes == SM_86.shared_bytes
    assert target.posing_as(SM_86, "sm_86") == SM_86
    with pytest.raises(ValueError, match="is 'sm_89'; accepted on sm_86: sm_80, sm_86"):
        target.posing_as(SM_86, "sm_89")


def test_any_gpu_can_be_named():
    assert target.named("sm_121") == SM_86._replace(arch=121)
    assert target.named("sm_103").shared_bytes == target.SM_100.shared_bytes
    assert target.named("gfx1100")[:2] == ("hip", "gfx1100")
    for name in "sm_75", "sm86", "h100":
        with pytest.raises(ValueError, match="accepted: sm_80 or later"):
            target.named(name)
