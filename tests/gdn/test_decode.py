"""`gdn.recurrent` and `gdn.step`. The harness's cases compare each with its reference in fp64."""

import pytest
import torch

import fusewright
from fusewright import gdn
from fusewright.gdn.step.api import STEP
from fusewright.harness import checking
from fusewright.harness.accuracy import PRODUCT, relative_error
from fusewright.harness.families.gdn.checks import CHECKS
from fusewright.harness.families.gdn.problems import FP32, state_error
from fusewright.harness.families.gdn.steps import Recurrent, Step
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import SM_90, has_triton

needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")
SMALL = dict(key_heads=2, heads=6, key_dim=8, value_dim=12, dtype=FP32)
CASES = {case.name: case for case in CHECKS if case.operator in ("gdn.recurrent", "gdn.step")}
each_operator = pytest.mark.parametrize("kind", [Recurrent, Step])


@needs_triton
@pytest.mark.parametrize("name", CASES)
def test_the_portable_kernels_pass_the_checks(device, name):
    assert checking.check(CASES[name], "portable", device).verdict.problem is None


@needs_triton
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.tuned])
def test_the_gluon_kernel_passes_the_checks(device, name):
    if device.type == "cuda":
        assert checking.check(CASES[name], "ampere", device).verdict.problem is None
    else:
        from support import emulator

        assert emulator.check(CASES[name].build, "ampere")[0] is None


@needs_triton
@pytest.mark.parametrize("clustered", [True, False])
def test_a_small_batch_is_right_with_a_cluster_and_without(device, monkeypatch, clustered):
    """Triton's own launcher makes none."""
    case = Step(2, key_heads=2, heads=6).case("")
    if device.type == "cuda":
        monkeypatch.setattr("fusewright.runtime.internals.is_triton_hooked", lambda: not clustered)
        STEP.forget_plans()
        assert checking.check(case, "ampere", device).verdict.problem is None
        STEP.forget_plans()
    else:
        from support import emulator

        monkeypatch.setattr(emulator.ptx, "CLUSTER_SIZE", 3 if clustered else 1)
        problem, calls = emulator.check(case.build, "ampere", target=SM_90, num_sms=SM_90.num_sms)
        assert problem is None and calls[0].config.cluster


def test_a_step_continues_a_prefill(device, single_kernel_backend):
    """The prefill takes other operators, whose references share no rule with the step's."""
    given = Step(2, 7, **SMALL, slots="none", extras=True).problem(Inputs(device))
    tokens = {name: given.pop(name) for name in "qkvzab"}
    del given["positions"]

    @fusewright.backend("reference")
    def prefill(length):
        q, k, v, z, a, b = (t[:, :length] for t in tokens.values())
        x = torch.cat([t.flatten(2) for t in (q, k, v)], 2)
        mixed, window = gdn.conv(x, given["conv_weight"], given["conv_bias"])
        q, k, v = (t.view(like.shape) for t, like in zip(mixed.split([16, 16, 72], 2), (q, k, v), strict=True))
        out, state = gdn.chunk(q, k, v, a, b, l2norm=True, a_log=given["a_log"], dt_bias=given["dt_bias"], max_beta=2)
        return gdn.gated_norm(out, z, given["norm_weight"], gate="sigmoid"), window, state

    (_, given["conv_states"], given["states"]), (out, window, state) = prefill(2), prefill(7)
    for span in slice(2, 3), slice(3, 7):
        found = gdn.step(**{name: t[:, span] for name, t in tokens.items()}, **given, max_beta=2, gate="sigmoid")
        assert relative_error(found, out[:, span]).max() < 1e-4
    assert torch.equal(given["conv_states"], window) and state_error(given["states"], state).max() < 1e-4


def test_long_decoding_is_as_one_chunked_call(device):
    case = Recurrent(1, 4096, **SMALL, slots="none")
    given = case.problem(Inputs(device))
    given["g"].fill_(-1e-4)
    states, tokens = given.pop("states"), [given[name] for name in ("q", "k", "v", "g", "beta")]
    with fusewright.backend("reference"):
        out, state = gdn.chunk(*(t.double() for t in tokens), initial_state=states.double(), l2norm=True)
    steps = zip(*(t.split(8, 1) for t in tokens), strict=True)
    found = torch.cat([gdn.recurrent(*step, states, None, l2norm=True) for step in steps], 1)
    assert relative_error(found, out).max() < 1e-3 and state_error(states, state).max() < 1e-4


@pytest.mark.parametrize("g", [-200, -1e6, -torch.inf])
def test_a_strong_decay_forgets(device, single_kernel_backend, g):
    case = Recurrent(2, 3, **SMALL)
    given = case.problem(Inputs(device))
    given["g"][:, 1] = g
    assert checking.attempt(case.trial(given))[1].problem is None


def run_everywhere(device, function):
    """Calls it on each backend with a kernel, for which dims of 128 are needed."""
    with fusewright.backend("portable"):
        function()
    if device.type == "cuda":
        function()
    else:
        from support import emulator

        with emulator.emulating(), fusewright.backend("ampere"):
            function()


@needs_triton
@each_operator
def test_a_slot_outside_the_pool_gives_nan_and_writes_nothing(device, kind):
    def check():
        given = kind(4, heads=1).problem(Inputs(device))
        given["slots"] = torch.tensor([0, -1, 5, -2], device=device)
        before = {name: t.clone() for name, t in given.items() if "states" in name}
        out = kind().ours(given)
        assert out[0].isfinite().all() and not out[1].any() and out[2:].isnan().all()
        for name, old in before.items():
            assert torch.equal(given[name][1:], old[1:]) and not torch.equal(given[name][0], old[0])

    run_everywhere(device, check)


@needs_triton
def test_position_zero_forgets_nan_and_padding_spreads_none(device):
    case = Step(1, 3, heads=1, slots="none", extras=True)

    def check():
        clean, dirty = (case.problem(Inputs(device)) for _ in range(2))
        dirty["positions"] = torch.tensor([[-1, 0, -1]], device=device)
        for name in "states", "conv_states":
            clean[name].zero_(), dirty[name].fill_(torch.nan)
        for name in "qkvzab":
            clean[name], dirty[name][:, ::2] = clean[name][:, 1:2], torch.nan
        expected, found = case.ours(clean | {"positions": None}), case.ours(dirty)
        assert not found[:, ::2].any() and relative_error(found[:, 1:2], expected).max() < PRODUCT
        assert torch.equal(dirty["conv_states"], clean["conv_states"])
        assert state_error(dirty["states"], clean["states"]).max() < 1e-5

    check()
    run_everywhere(device, check)


@pytest.mark.gpu
@each_operator
def test_a_slot_past_two_to_the_31_elements(kind):
    case = kind(1, key_heads=16, heads=32, slots="none")
    small = case.problem(Inputs(torch.device("cuda")))
    large = small | {name: t.new_empty(4097, *t.shape[1:]) for name, t in small.items() if "states" in name}
    for name in large.keys() & {"states", "conv_states"}:
        large[name][4096] = small[name][0]
    assert torch.equal(case.ours(large | {"slots": torch.tensor([4096], dtype=torch.int32).cuda()}), case.ours(small))
    assert torch.equal(large["states"][4096], small["states"][0])


@pytest.mark.gpu
@each_operator
@pytest.mark.parametrize("batch", [1, 40])
def test_steps_that_overlap_under_pdl_see_each_others_states(kind, batch):
    case = kind(batch, key_heads=16, heads=32, slots="shuffled")
    apart, together = (case.problem(Inputs(torch.device("cuda"))) for _ in range(2))
    for _ in range(30):
        expected = case.ours(apart)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [case.ours(together) for _ in range(30)][-1]
    graph.replay()
    assert torch.equal(found, expected) and torch.equal(together["states"], apart["states"])


@each_operator
def test_an_empty_batch(device, single_kernel_backend, kind):
    given = kind(1, **SMALL).problem(Inputs(device))
    rows = given.keys() & {*"qkvzabg", "beta", "slots"}
    assert kind().ours(given | {name: given[name][:0] for name in rows}).shape == (0, 1, 6, 12)


@pytest.mark.parametrize(
    "kind, change, message",
    [
        (Recurrent, lambda p: dict(slots=torch.tensor([1, 1])), "slots holds 1 more than once"),
        (Recurrent, lambda p: dict(slots=torch.tensor([0, 3])), "slots holds 3; accepted: -1 to 2"),
        (Recurrent, lambda p: dict(slots=None, states=p["states"][:1]), "accepted without `slots`: 2 or more"),
        (Recurrent, lambda p: dict(states=p["states"].mT), r"states has shape .* \[slots, 6, 12, 8\]"),
        (Recurrent, lambda p: dict(states=p["states"].bfloat16()), "states has dtype torch.bfloat16"),
        (Recurrent, lambda p: dict(states=p["states"][:1].expand(3, -1, -1, -1)), "share memory"),
        (Recurrent, lambda p: dict(v=p["v"][:, :, :5]), "v has 5 heads"),
        (Recurrent, lambda p: dict(v=p["v"].requires_grad_()), "no backward for v"),
        (Step, lambda p: {name: p[name].repeat_interleave(9, 1) for name in "qkvzab"}, "gdn.chunk takes any. is 9"),
        (Step, lambda p: dict(conv_states=torch.zeros(3, 104, 4)), r"conv_states has shape .* \[3, 104, 3\]"),
        (Step, lambda p: dict(a=p["a"].view(2, 1, 3, 2)), r"a has shape .* \[2, 1, 2, 3\]"),
        (Step, lambda p: dict(a_log=p["a_log"][:2]), "a_log has shape"),
    ],
)
def test_bad_input(kind, change, message):
    given = kind(**SMALL).problem(Inputs(torch.device("cpu")))
    with pytest.raises((TypeError, ValueError), match=message):
        kind().ours(given | change(given))
