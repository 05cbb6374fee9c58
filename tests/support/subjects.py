"""Calls of every registered operator, captured from the harness's check cases, for tests/contract."""

import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

import fusewright
from fusewright.harness import accuracy, checking, environment
from fusewright.harness.cases import has_backend
from fusewright.harness.families import FAMILIES
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.harness.families.moe.checks import named
from fusewright.harness.families.moe.trials import Layer
from fusewright.harness.families.trimul.checks import Update
from fusewright.harness.inputs import Inputs
from fusewright.runtime import dry_run
from fusewright.runtime.backends import CannotServe
from fusewright.runtime.operator import Operator
from fusewright.runtime.target import target_of

DEVICE = environment.default_device()
GUARD_BYTES = 512  # before and after a copy of a storage, which so keeps its alignment
CHECKS = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}

_LENGTHS, _ATTENTION = (700, 0, 700, 65, 2, 130, 64, 9), Attention("random", 700, 900, 2, 4, 2, mask_heads=2)
# A race needs many blocks and tiles, so a GPU takes these as well.
LARGER = {
    **{f"decode-{kind}": Decode(kind, "paged", lengths=_LENGTHS).case("") for kind in ("bf16", "fp8", "fp8_block")},
    "decode-mxfp4": Decode("mxfp4", "ragged", tokens=2, lengths=_LENGTHS).case(""),
    "decode-128-heads": Decode("bf16", "paged", heads=128, lengths=_LENGTHS).case(""),
    "experts-600-tokens": named("experts", Layer(tokens=600, top_k=4, experts=64, hidden=256, inner=256)),
    "attention": replace(_ATTENTION, deterministic=False).case(""),
    "attention-deterministic": _ATTENTION.case(""),
    "attention-192": replace(_ATTENTION, dim=192).case(""),
    "trimul": Update(length=70).case(""),
}
CASES = LARGER | CHECKS if DEVICE.type == "cuda" else CHECKS


@contextmanager
def forced(backend):
    """It holds for one thread, so backward passes stay on that thread."""
    with fusewright.backend(backend), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def watching(note):
    """`note` gets each operator and its call, before the call runs."""
    real = Operator.__call__

    def call_and_note(operator, call, *wanted):
        note(operator, call)
        return real(operator, call, *wanted)

    with mock.patch.object(Operator, "__call__", call_and_note):
        yield


def build(name, seed=0):
    """Another seed gives the same shapes, with other values, indices and lengths."""
    make = CASES[name].build
    if seed and isinstance(make, Decode):
        make = replace(make, lengths=make.lengths[::-1])
    with fusewright.backend("reference"):
        return make(Inputs(DEVICE, seed))


def on_cpu(case):
    return ["cpu"] if DEVICE.type == "cpu" and has_backend(case.operator, "cpu") else []


@functools.cache
def _dry_runs():
    """For each backend and operator: a case's name, the number of the call in that case, its dispatch and its bytes."""
    found, target = {}, target_of(DEVICE)
    for name, case in CASES.items():
        trial = build(name)
        for backend in {"reference", *checking.kernel_backends(case, target), *on_cpu(case)}:
            calls = []
            try:
                with forced(backend), dry_run.reading(lambda plan: None), fusewright.trace() as dispatches:
                    with watching(lambda *pair, calls=calls: calls.append(pair)):
                        trial.call()
            except CannotServe:
                assert not case.requires(backend), name
                continue
            for number, ((operator, call), dispatch) in enumerate(zip(calls, dispatches, strict=True)):
                size = sum(t.nbytes for t in operator.tensors(call) if t is not None)
                found.setdefault((operator.name, backend), []).append((name, number, dispatch, size))
    return found


def places(operator, backend):
    """The cases and call numbers that reach each of the operator's kernels: the larger ones, and then the smallest."""
    chosen, reached = [], set()
    found = _dry_runs().get((operator, backend), [])
    if backend == "reference":
        return [(name, number) for name, number, *_ in found if name in CHECKS][:1]
    for name, number, dispatch, _ in sorted(found, key=lambda each: (each[0] not in LARGER, each[3])):
        kernels = {(dispatch.operator, kernel) for kernel in dispatch.kernel.split("+")}
        if dispatch.backend == backend and (name in LARGER or not kernels <= reached):
            chosen.append((name, number))
            reached |= kernels
    return chosen


def as_bytes(tensor):
    """A view, with one more dimension for the bytes of an element."""
    strides = *(stride * tensor.itemsize for stride in tensor.stride()), 1
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * tensor.itemsize
    return view.set_(tensor.untyped_storage(), start, (*tensor.shape, tensor.itemsize), strides)


def copied(operator, call, padding=0):
    """The call on new memory with the same strides, and that memory. Every byte outside its tensors is `padding`."""
    memory, tensors = {}, []
    for t in operator.tensors(call):
        if t is not None:
            storage = t.untyped_storage()
            if storage.data_ptr() not in memory:
                size = storage.nbytes() + 2 * GUARD_BYTES
                memory[storage.data_ptr()] = torch.full((size,), padding, dtype=torch.uint8, device=t.device)
            new, start = memory[storage.data_ptr()].untyped_storage(), t.storage_offset() + GUARD_BYTES // t.itemsize
            old, t = t, torch.empty(0, dtype=t.dtype, device=t.device).set_(new, start, t.shape, t.stride())
            once = tuple(slice(None) if stride else slice(1) for stride in t.stride())  # of an expanded dimension
            as_bytes(t)[once].copy_(as_bytes(old)[once])
        tensors.append(t)
    return operator.with_tensors(call, tensors), list(memory.values())


@functools.cache
def _captured(name, backend, seed):
    """A case's calls as they were before they ran. New memory holds NaN meanwhile, and the case must still pass."""
    trial, calls = build(name, seed), []
    with fusewright.backend("reference"):
        expected = trial.expect()

    def keep(operator, call):
        in_backward = torch._C._current_graph_task_id() != -1
        tracked = [t is not None and t.requires_grad and not in_backward for t in operator.tensors(call)]
        calls.append((operator, copied(operator, call)[0], tracked, len(trial.varying) * in_backward))

    with forced(backend), checking.poisoned_allocations(), watching(keep):
        results = trial.call()
    assert accuracy.compare(results, expected).problem is None, name
    return calls


def _is_poison(t):
    if t.is_floating_point():
        return t.float().isnan()
    return t if t.dtype == torch.bool else t == torch.iinfo(t.dtype).max


class Subject:
    """One call of an operator on memory of its own, and what it gave the first time."""

    def __init__(self, name, number, backend, seed=0):
        self.name, self.backend, self._number = name, backend, number
        self.operator, call, self.tracked, self._varying = _captured(name, backend, seed)[number]
        self.call, self.memory = copied(self.operator, call)
        self.contents = [part.clone() for part in self.memory]
        with forced(backend):
            self.first = [t.clone() for t in self.effects(self.operator(self.call))]
            pairs = zip(self.memory, self.contents, strict=True)
            self._overwritten = [(part, old) for part, old in pairs if not torch.equal(part, old)]
            self.restore()
            with checking.poisoned_allocations():
                # What a forward leaves for its backward may have padding that nothing writes or reads.
                self._written = [~_is_poison(t) for t in self.effects(self.operator(self.call))]
        self.restore()

    def __repr__(self):
        return f"{self.operator.name} in {self.name} on {self.backend}"

    def other(self):
        """Other contents of the same sizes. On a CPU, the size of a packed weight's factors depends on their values."""
        for seed in range(1, 33):
            other = Subject(self.name, self._number, self.backend, seed)
            if [*map(len, other.memory)] == [*map(len, self.memory)]:
                return other
        raise AssertionError(f"no seed gives the sizes of {self}")

    def effects(self, results, call=None):
        """The results, then the tensors that the operator writes to."""
        call = call or self.call
        return [*results, *(call[place] for place in self.operator._mutated if call[place] is not None)]

    def restore(self):
        for part, old in self._overwritten:
            part.copy_(old)

    def take_contents(self, other):
        for part, contents in zip(self.memory, other.contents, strict=True):
            part.copy_(contents)

    def differs(self, effects):
        """A flag on the device, so the host does not wait. A result that is summed in any order need only be near."""
        triples = list(zip(effects, self.first, self._written, strict=True))
        changed = [((as_bytes(new) != as_bytes(old)).any(-1) & written).any() for new, old, written in triples]
        wrong = torch.stack(changed).sum() > self._varying
        for new, old, written in triples if self._varying else ():
            new, old = (torch.where(written, each.float(), 0) for each in (new, old))
            wrong |= ~((new - old).norm() <= accuracy.PRODUCT * old.norm())
        return wrong

    def differs_again(self):
        self.restore()
        return self.differs(self.effects(self.operator(self.call)))
