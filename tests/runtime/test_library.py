"""When a call skips PyTorch's dispatcher. Without a GPU, CPU tensors pass for CUDA ones."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from fusewright.runtime import library, settings


def _scaled(x, bias, factor):
    assert type(factor) is float and not x.is_neg()
    return (x * factor,)


_operator = library.define(
    "test_scaled(Tensor x, Tensor? bias, float factor) -> Tensor[]",
    _scaled,
    lambda x, *_: [torch.empty_like(x)],
    shortcut=True,
)


def scaled(x, factor=2.0):
    return library.call_without_backward("scaled", _operator, (x, None), factor)[0]


@pytest.fixture
def x(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cuda", torch.Tensor.is_cpu)
    return torch.randn(3, device=device)


def skips(x, factor=2.0):
    return library._shortcut(_operator, (x, None), (factor,)) is not None


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_plain_call_skips_it(x, context):
    with context():
        assert skips(x) and torch.equal(scaled(x), x * 2)
        assert torch.equal(library.call(_operator, (x, None), 2.0)[0], x * 2)


@pytest.mark.parametrize("observer", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")])
def test_a_mode_does_not(x, observer):
    with observer():
        assert not skips(x)


def test_the_profiler_sees_the_operator(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scaled(x)
    assert "fusewright::test_scaled" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_see_the_operator(x):
    for pre_dispatch in False, True:
        assert "test_scaled" in make_fx(lambda x: scaled(x), pre_dispatch=pre_dispatch)(x).code
    assert "test_scaled" in str(torch.jit.trace(lambda x: scaled(x), x).graph)


def test_torch_compile_sees_the_operator_and_the_environment(x, monkeypatch):
    read, graphs = settings.variable("FUSEWRIGHT_TEST"), []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph, fullgraph=True)
    def compiled(x):
        return scaled(x, float(read() or 2))

    monkeypatch.delenv("FUSEWRIGHT_TEST", raising=False)
    assert read() is None and torch.equal(compiled(x), x * 2) and "test_scaled" in graphs[0]
    monkeypatch.setenv("FUSEWRIGHT_TEST", "3")
    assert read() == "3" and torch.equal(scaled(x, float(read())), x * 3)


def test_tensors_that_do_not_hold_their_values_do_not(x):
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    lazy = torch._neg_view(x), torch._efficientzerotensor(3, device=x.device), x.to("meta"), fake
    assert not any(map(skips, lazy))
    assert torch.equal(scaled(lazy[0]), x * -2)
    assert not torch.vmap(lambda row: torch.full_like(row, skips(row)))(x).any()


def test_an_option_of_another_type_is_converted(x):
    assert not skips(x, 2) and torch.equal(scaled(x, 2), x * 2)


def test_a_gradient_is_still_refused(x):
    weight = torch.nn.Parameter(x)
    with torch.no_grad():
        assert skips(weight) and not scaled(weight).requires_grad
    with pytest.raises(RuntimeError, match="scaled has no backward"):
        scaled(weight).sum().backward()
