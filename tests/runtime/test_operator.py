"""When a call skips PyTorch's dispatcher, and which plan it finds."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fusewright
from fusewright import moe
from fusewright.runtime import internals, operator
from fusewright.runtime.operator import OPERATORS, Operator


def top(logits):
    return moe.route(logits, 2)[0]


@pytest.fixture
def logits(device):
    """They have been routed often enough for the quickest way to their plan."""
    logits = torch.randn(3, 8, device=device)
    for _ in range(3):
        top(logits)
    return logits


def calls_of(name, call):
    with mock.patch.object(Operator, name, autospec=True, side_effect=getattr(Operator, name)) as method:
        call()
    return method.call_count


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_plain_call_skips_the_dispatcher(logits, context):
    with context():
        assert calls_of("_through_dispatcher", lambda: top(logits)) == 0


@pytest.mark.parametrize("observer", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")])
def test_a_mode_sees_the_call(logits, observer):
    with observer():
        assert calls_of("_through_dispatcher", lambda: top(logits)) == 1


def test_the_profiler_sees_the_operator(logits):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        top(logits)
    assert "fusewright::moe_route" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_tracers_see_the_operator(logits):
    for pre_dispatch in False, True:
        assert "moe_route" in make_fx(top, pre_dispatch=pre_dispatch)(logits).code
    assert "moe_route" in str(torch.jit.trace(top, logits).graph)


def test_torch_compile_sees_the_environment(monkeypatch):
    read = internals.variable("FUSEWRIGHT_TEST")
    monkeypatch.delenv("FUSEWRIGHT_TEST", raising=False)
    assert torch.compile(lambda x: x * float(read() or 2), backend="eager", fullgraph=True)(torch.ones(())) == 2
    monkeypatch.setenv("FUSEWRIGHT_TEST", "3")
    assert read() == "3"


def test_tensors_that_do_not_hold_their_values(logits):
    assert torch.equal(top(torch._neg_view(logits)), top(-logits))
    assert torch.equal(top(torch._efficientzerotensor(3, 8, device=logits.device)), top(torch.zeros_like(logits)))
    assert top(logits.to("meta")).is_meta
    with FakeTensorMode() as mode:
        assert top(mode.from_tensor(logits)).shape == (3, 2)


def test_a_tangent_is_refused(logits):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="logits has a forward-mode tangent"):
        top(torch.autograd.forward_ad.make_dual(logits, logits))


def test_a_warm_plan_is_not_taken_for_tensors_that_differ(single_kernel_backend, device):
    """In strides, alignment, dtype or the need for a gradient."""
    memory = torch.randn(64, device=device)
    x = memory[:24].view(3, 8)
    for other in x, x, x, memory[:24].view(8, 3).T, memory[1:25].view(3, 8), x.bfloat16(), memory[24:48].view(3, 8):
        assert torch.equal(top(other).long(), other.topk(2).indices)
    assert calls_of("_find", lambda: top(x)) == 0
    assert calls_of("_find", lambda: top(memory[1:25].view(3, 8))) == 1
    assert any(result.requires_grad for result in moe.route(x.clone().requires_grad_(), 2))


def test_a_result_that_is_not_wanted_is_scratch_in_that_call_only(single_kernel_backend, device):
    calls, route = [], OPERATORS["moe_route"]
    with mock.patch.object(Operator, "__call__", lambda _, call: calls.append(call) or route.run(call)):
        moe.route(torch.randn(3, 8, device=device), 2)
    expected = route.run(calls[0])
    for wanted in 1, 1, 1, None, None, None, 1:
        found = route(calls[0], wanted)
        assert len(found) == (2 if route.takes_reference(device) else wanted or 2)
        assert all(map(torch.equal, found, expected))


def test_the_plans_that_have_waited_longest_go_first(monkeypatch):
    monkeypatch.setattr(operator, "MAX_PLANS", 8)
    OPERATORS["moe_route"].forget_plans()

    def route(*counts):
        return calls_of("_plan", lambda: [top(torch.zeros(count, 8)) for count in counts])

    with fusewright.backend("reference"):
        assert [route(1, new) for new in range(2, 30)] == [2] + [1] * 27
        assert route(1, 29, 28) == 0 and route(2) == 1
    assert len(OPERATORS["moe_route"]._entries) <= 8
