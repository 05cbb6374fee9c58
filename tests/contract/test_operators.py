"""What every registered operator promises. A new one gets all these tests from its check case in the harness."""

import functools
import gc
import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.subjects import CASES, CHECKS, DEVICE, Subject, as_bytes, build, copied, forced, places, watching

import fusewright
from fusewright.harness import accuracy, checking
from fusewright.runtime import backends
from fusewright.runtime.autograd import Gradients
from fusewright.runtime.operator import OPERATORS, Operator
from fusewright.runtime.target import has_triton, target_of

ON_GPU = DEVICE.type == "cuda"
# The Python calls that a warm call may make, up to its plan: for each operator, and more if autograd records it.
MAX_PYTHON_CALLS = {Operator.__call__.__code__: 45, Gradients.apply.__code__: 60}
PACKAGE = str(Path(fusewright.__file__).parent)
NAMES = sorted(name for name, operator in OPERATORS.items() if operator.package.startswith("fusewright."))
needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")


def backends_of(name):
    """Those that the operator has for this machine."""
    package = OPERATORS[name].package
    if ON_GPU:
        return backends.candidates(name, package, target_of(DEVICE))
    return ["reference", "cpu"] if importlib.util.find_spec(f"{package}.cpu") else ["reference"]


SERVED = [(name, backend) for name in NAMES for backend in backends_of(name)]


@pytest.fixture(scope="module", params=SERVED, ids="-".join)
def served(request):
    name, backend = request.param
    if not (found := places(name, backend)):
        assert places(name, "portable" if ON_GPU else "reference"), f"no check case calls {name}"
        pytest.skip("it shares the next backend's kernels")
    return [Subject(*place, backend) for place in found]


@pytest.fixture
def subjects(served):
    for subject in served:
        subject.take_contents(subject)
    with forced(served[0].backend):
        yield served


@pytest.mark.parametrize("name", NAMES)
def test_a_check_case_calls_it(name):
    assert places(name, "reference"), f"{name} needs a case in fusewright.harness.families"


def tracking(subject, flags):
    """A copy of its call, in which those tensors require a gradient."""
    call, _ = copied(subject.operator, subject.call)
    for t, flag in zip(subject.operator.tensors(call), flags, strict=True):
        if flag:
            t.requires_grad_()
    return call


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    subject = Subject(*places(name, "reference")[0], "reference")
    has_backward = subject.operator._gradients and subject.operator._gradients._backward
    flags = [bool(has_backward) and tracked for tracked in subject.tracked]
    with forced("reference"):
        torch.library.opcheck(subject.operator.op, tuple(tracking(subject, flags)))


@pytest.mark.parametrize("name", NAMES)
@forced("reference")
def test_a_missing_backward_raises(name):
    subject = Subject(*places(name, "reference")[0], "reference")
    operator = subject.operator
    call = tracking(subject, [t is not None and t.is_floating_point() for t in operator.tensors(subject.call)])
    if operator._gradients and operator._gradients._backward:
        assert operator(call)[0].requires_grad
    elif any(t is not None and t.requires_grad for t in operator.tensors(call)):
        with pytest.raises((RuntimeError, ValueError), match="has no backward"):
            next(t for t in operator(call) if t.requires_grad).float().sum().backward()


@functools.cache
def cases_of(function):
    """For each operator that the public function reaches, the first case that does."""
    found = {}
    for name, case in CHECKS.items():
        if case.operator == function:
            with forced("reference"), watching(lambda operator, _, name=name: found.setdefault(operator.name, name)):
                fusewright.warmup(build(name).call)
    return sorted(set(found.values()))


public_functions = pytest.mark.parametrize("function", dict.fromkeys(case.operator for case in CHECKS.values()))


@public_functions
def test_torch_compile_takes_the_whole_graph(function):
    *path, attribute = function.split(".")
    module, backend = functools.reduce(getattr, path, fusewright), "inductor" if ON_GPU else "aot_eager"
    options = {"compile_threads": 1} if ON_GPU else None
    for name in cases_of(function):
        torch.compiler.reset()
        compiled = mock.Mock(
            wraps=torch.compile(getattr(module, attribute), fullgraph=True, backend=backend, options=options)
        )
        with fusewright.backend("reference"):
            expected = build(name).expect()
        with mock.patch.object(module, attribute, compiled):
            results = build(name).call()
        assert compiled.called and accuracy.compare(results, expected).problem is None, name


def python_calls(call):
    """For each entry into the package, from outside it or from the harness: the calls that it makes and may make."""
    counts, entered = [], []

    def profile(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and not entered and file.startswith(PACKAGE) and not file.startswith(f"{PACKAGE}/harness"):
            entered.append(frame)
            counts.append([0, 0])
        if event == "call" and entered:
            counts[-1][0] += 1
            counts[-1][1] += MAX_PYTHON_CALLS.get(frame.f_code, 0)
        elif event == "return" and entered and frame is entered[0]:
            entered.clear()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return counts


@pytest.fixture
def no_launches():
    """Plans give zeros and run no step, so the count is the same on every machine."""

    def load(plan):
        zeros = [torch.zeros(t.shape, dtype=t.dtype, device=plan.device) for t in plan.outputs]
        return SimpleNamespace(run=lambda *_: list(map(torch.clone, zeros)))

    with ExitStack() as stack:
        stack.enter_context(mock.patch("fusewright.runtime.operator._program_class", lambda: load))
        stack.enter_context(mock.patch("fusewright.moe.cpu_layout.suits", return_value=False))  # weights as on a GPU
        for operator in OPERATORS.values():
            operator.forget_plans()
            stack.callback(operator.forget_plans)
        yield


@needs_triton
@public_functions
def test_a_warm_call_makes_few_python_calls(no_launches, function):
    for name in cases_of(function):
        call = build(name).call
        with forced(checking.kernel_backends(CASES[name], target_of(DEVICE))[0]):
            call(), call()
            counts = [(made, allowed) for made, allowed in python_calls(call) if allowed]
        assert counts and all(made <= allowed for made, allowed in counts), (name, counts)


def check_padding(subject):
    call, memory = copied(subject.operator, subject.call, padding=0xFF)
    with checking.poisoned_allocations():
        assert not subject.differs(subject.effects(subject.operator(call), call)), subject
    for t in subject.operator.tensors(call):
        if t is not None:
            as_bytes(t).fill_(0xFF)
    assert all((part == 0xFF).all() for part in memory), f"{subject} wrote outside its tensors"


def test_nan_around_the_tensors_and_in_new_memory_changes_nothing(subjects):
    for subject in subjects:
        check_padding(subject)


@needs_triton
@pytest.mark.skipif(ON_GPU, reason="the kernels run on the GPU")
@pytest.mark.parametrize("name", NAMES)
def test_nan_changes_nothing_in_the_interpreter(name):
    with forced("portable"):
        check_padding(Subject(*places(name, "portable")[0], "portable"))


def test_a_warm_up_writes_nothing_and_gives_zeros(subjects):
    for subject in subjects:
        results = []
        with checking.poisoned_allocations():
            fusewright.warmup(lambda subject=subject, results=results: results.extend(subject.operator(subject.call)))
        assert all(map(torch.equal, subject.memory, subject.contents)), subject
        assert not any(accuracy.raw_bytes(t).any() for t in results), subject
        assert [t.shape for t in subject.effects(results)] == [t.shape for t in subject.first]


def test_a_plan_follows_new_contents(subjects):
    """This also shows that the comparison in the other tests can fail."""
    for subject in subjects:
        other = subject.other()
        subject.take_contents(other)
        effects = subject.effects(subject.operator(subject.call))
        assert not other.differs(effects), subject
        assert subject.differs(effects) or all(map(torch.equal, subject.contents, other.contents)), subject


@pytest.fixture(scope="module")
def keep_busy():
    """A function that keeps GEMMs and copies queued on another stream. Each is short, so ours run among them."""
    if not ON_GPU:
        yield lambda: None
        return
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


def test_repeats_give_the_same_bits_under_load(keep_busy, subjects):
    for subject in subjects:
        differences = []
        for _ in range(500 if ON_GPU else 2):
            keep_busy()
            differences.append(subject.differs_again())
        assert not torch.stack(differences).any(), subject


def _differs_on_own_stream(start, subject):
    with forced(subject.backend), torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
        start.wait(timeout=60)
        subject.differs_again()  # fills the stream's memory pool
        start.wait(timeout=60)
        if ON_GPU:
            torch.cuda._sleep(50_000_000)  # both queues fill before either runs
        return torch.stack([subject.differs_again() for _ in range(20 if ON_GPU else 2)]).any().item()


def test_two_threads_on_two_streams_share_nothing(subjects):
    """Their shapes are the same, so they share one plan."""
    interval = sys.getswitchinterval()
    for subject in subjects:
        pair, work = (subject, subject.other()), functools.partial(_differs_on_own_stream, threading.Barrier(2))
        if ON_GPU:
            torch.cuda.synchronize()
        sys.setswitchinterval(1e-5)  # so that the threads take turns within a call
        try:
            with ThreadPoolExecutor(2) as threads:
                assert list(threads.map(work, pair)) == [False, False], subject
        finally:
            sys.setswitchinterval(interval)


@pytest.mark.gpu
def test_a_call_may_be_the_first_that_its_thread_makes(subjects):
    """Its plan and its memory are at hand, so nothing has given the thread a CUDA context."""
    for subject in subjects:
        subject.differs_again()
        subject.restore()
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(forced(subject.backend)(subject.operator), subject.call).result()
        assert not subject.differs(subject.effects(results)), subject


@pytest.mark.gpu
def test_a_graph_follows_new_values_lengths_routing_and_masks(subjects):
    for subject in subjects:
        other, graph = subject.other(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = subject.operator(subject.call)
        for source in other, subject, other:
            subject.take_contents(source)
            graph.replay()
            assert not source.differs(subject.effects(results)), subject


@pytest.mark.gpu
def test_the_host_does_not_wait(subjects):
    for subject in subjects:
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = subject.operator(subject.call)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not subject.differs(subject.effects(results)), subject


def _held_after(call, count):
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 attribute names
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sys.getallocatedblocks()


@pytest.mark.gpu
@public_functions
def test_no_memory_is_held(function):
    """With any backward pass. On the host, one object kept by each call would show."""
    for name in cases_of(function):
        call = build(name).call
        with torch.autograd.set_multithreading_enabled(False):
            before, after = _held_after(call, 50), _held_after(call, 1000)
        assert after[0] <= before[0] and after[1] <= before[1], name
        assert after[2] - before[2] < 500, name
