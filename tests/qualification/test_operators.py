"""What every operator promises on every GPU backend: the same bits, no shared state, live graphs and flat memory."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright.harness import accuracy, holdings
from fusewright.harness.families import FAMILIES
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.harness.families.moe.checks import named
from fusewright.harness.families.moe.trials import Layer
from fusewright.harness.families.trimul.checks import Update
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import target_of

CHECKS = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}
EVEN, SKEWED = (700,) * 8, (1, 0, 700, 65, 2, 130, 64, 9)
_ATTENTION = Attention("random", 700, 900, batch=2, heads=4, kv_heads=2, mask_heads=2)

# One call of each public operator.
CALLS = {
    "decode": Decode("bf16", "paged", lengths=EVEN).case(""),
    "decode_ragged": Decode("bf16", "ragged", tokens=2, lengths=SKEWED).case(""),
    "append": CHECKS["mla/append/fp8"],
    "gather": CHECKS["mla/gather/mxfp4"],
    "rope_append": CHECKS["mla/rope_append/bf16"],
    "merge": CHECKS["mla/merge/bf16"],
    "rotate": CHECKS["rope/rotate/halves"],
    "mla_rope": CHECKS["rope/ixformer/mla_rope"],
    "mla_copy_kv": CHECKS["rope/ixformer/mla_copy_kv"],
    "linear": CHECKS["moe/linear/5-bit/ragged"],
    "indexed_linear": CHECKS["moe/indexed_linear/mxfp4/mapped"],
    "indexed_mlp": CHECKS["moe/indexed_mlp/2-bit/gelu"],
    "experts": CHECKS["moe/experts/4-bit/1-token"],
    "route": CHECKS["moe/route/deepseek-v3"],
    "embedding": CHECKS["moe/embedding/6-bit"],
    "attention": replace(_ATTENTION, training=False).case(""),
    "trimul": Update(length=70, training=False).case(""),
}
# A forward and a backward.
STEPS = {
    "rotate-training": CHECKS["rope/gradient/halves"],
    "experts-training": CHECKS["moe/experts/4-bit/gradient"],
    "attention-training": replace(_ATTENTION, deterministic=False).case(""),
    "trimul-training": Update(length=70).case(""),
}
# The other kernels of those operators.
OTHERS = {
    **{f"decode-{kind}": Decode(kind, "paged", lengths=EVEN).case("") for kind in ("fp8", "fp8_block", "mxfp4")},
    "decode-wide": Decode("bf16", "paged", heads=128, lengths=EVEN).case(""),
    "experts-many": named("experts", Layer(tokens=600, top_k=4, experts=64, hidden=256, inner=256)),
    "attention-deterministic": _ATTENTION.case(""),
    "attention-stored": replace(_ATTENTION, dim=192).case(""),
}
CASES = CALLS | STEPS | OTHERS


def on_each_backend(cases):
    pairs = [(name, each) for name, case in cases.items() for each in ("hopper", "portable")[not case.tuned :]]
    return pytest.mark.parametrize("name, backend", pairs)


@contextmanager
def forced(backend):
    """It holds for one thread, so backward passes stay on that thread."""
    with fusewright.backend(backend), torch.autograd.set_multithreading_enabled(False):
        yield


class Subject:
    """A case's trial, found right once. An input that its call overwrites is put back before each later call."""

    def __init__(self, name, backend, device, other=False):
        """The `other` has the same shapes, but new values, indices and lengths."""
        if backend == "hopper" and not target_of(device).is_hopper:
            pytest.skip("needs an sm_90 GPU")
        build = CASES[name].build
        if other and isinstance(build, Decode):
            build = replace(build, lengths=SKEWED[::-1])
        with fusewright.backend("reference"):
            self.trial = build(Inputs(device, seed=int(other)))
            self.expected = self.trial.expect()
        self.memory = holdings.memory(self.trial.call)
        self.contents = [part.clone() for part in self.memory]
        with forced(backend):
            results = self.trial.call()
        assert accuracy.compare(results, self.expected).problem is None
        self.first = self.bits(results)
        pairs = zip(self.memory, self.contents, strict=True)
        self._overwritten = [(part, old) for part, old in pairs if not torch.equal(part, old)]

    def bits(self, results):
        """Of all results but dQ in attention's default backward, which is summed in any order."""
        steady = (result for name, result in results.items() if name not in self.trial.varying)
        return torch.cat([result.detach().contiguous().view(-1).view(torch.uint8) for result in steady])

    def restore(self):
        for part, old in self._overwritten:
            part.copy_(old)

    def differs(self):
        """Calls it again. The answer stays on the device, so the host does not wait."""
        self.restore()
        return (self.bits(self.trial.call()) != self.first).any()


def test_the_table_has_every_public_operator():
    public = {case.operator for case in CHECKS.values() if not case.operator.startswith("compat.")}
    assert public <= {case.operator for case in CALLS.values()}


@pytest.mark.parametrize("name", ["decode", "rope_append", "merge", "mla_rope", "experts", "attention", "trimul"])
def test_a_trial_takes_over_the_contents_of_another(device, name):
    subject, other = (Subject(name, "reference", device, other) for other in (False, True))
    with forced("reference"):
        assert not subject.differs()
        for part, contents in zip(subject.memory, other.contents, strict=True):
            part.copy_(contents)
        assert torch.equal(subject.bits(subject.trial.call()), other.first)
    assert not torch.equal(subject.first, other.first)


@pytest.fixture(scope="module")
def keep_busy():
    """A function that keeps products and copies queued on another stream. Each is short, so ours run among them."""
    square, large = torch.randn(2, 2048, 2048, device="cuda").bfloat16(), torch.zeros(2**22, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.mm(*square)
    with torch.cuda.graph(graph):
        for _ in range(50):
            torch.mm(*square)
            large.add_(1)

    def top_up():
        if stream.query():
            with torch.cuda.stream(stream):
                graph.replay()

    yield top_up
    torch.cuda.synchronize()


@pytest.mark.gpu
@on_each_backend(CASES)
def test_a_thousand_repeats_give_the_same_bits_under_load(keep_busy, device, name, backend):
    subject, differences = Subject(name, backend, device), []
    with forced(backend):
        for _ in range(1000):
            keep_busy()
            differences.append(subject.differs())
    assert torch.stack(differences).sum().item() == 0


@pytest.mark.gpu
@on_each_backend(CASES)
def test_two_threads_on_two_streams_share_nothing(device, name, backend):
    """Their shapes are the same, so they share one plan."""
    subjects, start = [Subject(name, backend, device, other) for other in (False, True)], threading.Barrier(2)

    def work(subject):
        with forced(backend), torch.cuda.stream(torch.cuda.Stream()):
            start.wait(timeout=60)
            subject.differs()  # fills the stream's memory pool
            start.wait(timeout=60)
            torch.cuda._sleep(50_000_000)  # both queues fill before either runs
            return torch.stack([subject.differs() for _ in range(30)]).sum().item()

    torch.cuda.synchronize()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that the threads take turns within a call
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(work, subjects)) == [0, 0]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.gpu
@on_each_backend(CALLS)
def test_a_call_may_be_the_first_that_its_thread_makes(device, name, backend):
    """Its plan and its memory are at hand, so nothing has given the thread a CUDA context."""
    subject = Subject(name, backend, device)
    subject.restore()
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(fusewright.backend(backend)(subject.trial.call)).result()
    assert torch.equal(subject.bits(results), subject.first)


@pytest.mark.gpu
@on_each_backend(CASES)
def test_a_graph_follows_new_values_lengths_routing_and_masks(device, name, backend):
    subject, other = (Subject(name, backend, device, other) for other in (False, True))
    graph = torch.cuda.CUDAGraph()
    with forced(backend), torch.cuda.graph(graph):
        results = subject.trial.call()
    for source in other, subject, other:
        for part, contents in zip(subject.memory, source.contents, strict=True):
            part.copy_(contents)
        graph.replay()
        assert torch.equal(subject.bits(results), source.first)
    assert accuracy.compare(results, other.expected).problem is None


@pytest.mark.gpu
@on_each_backend(CALLS | STEPS)
def test_memory_is_flat(device, name, backend):
    """Over 10,000 calls, or 1,000 steps of training. On the host, one object kept by each call would show."""
    call, count = Subject(name, backend, device).trial.call, 10_000 if name in CALLS else 1000

    def held_after(calls):
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 of the attribute names that Triton's launchers make
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sys.getallocatedblocks()

    with forced(backend):
        before, after = held_after(50), held_after(count)
    assert after[0] <= before[0] and after[1] <= before[1]
    assert after[2] - before[2] < count // 2
