"""`Operator`: from a typed tuple of arguments to a `torch.library` operator, its backends and its plans."""

import functools
import itertools
import math
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary as has_mode

from fusewright.runtime import autocast, autograd, backends, checks, dry_run, internals
from fusewright.runtime import target as targets
from fusewright.runtime.internals import is_observed, is_triton_hooked, may_have_tangents
from fusewright.runtime.plan import Output, Plan

Call = TypeVar("Call", bound=tuple[Any, ...])
Length = Annotated[int, "SymInt"]  # an option that torch.compile may keep symbolic

MAX_PLANS = 4096  # of each operator; then the quarter that has waited longest goes
MAX_RECENT = 8  # plans with one sketch
OPERATORS: dict[str, "Operator[Any]"] = {}

_TENSOR_TYPES = {Tensor: "Tensor{}", Tensor | None: "Tensor{}?", list[Tensor]: "Tensor{}[]"}
_OPTION_TYPES = {bool: "bool", int: "int", Length: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {bool: bool, int: int, Length: int, float: float}
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_forced_variable, _check_variable = map(internals.raw_variable, ("FUSEWRIGHT_BACKEND", "FUSEWRIGHT_CHECK"))
_address, _clock = Tensor.data_ptr, itertools.count(1)


def _first(tensors: Sequence[Any]) -> Any:
    for t in tensors:
        if t is not None:
            return t
    return None


@dataclass(slots=True)
class _Entry:
    """What is kept for one shape: no tensor and no result."""

    dispatch: backends.Dispatch
    program: Any  # None if `function` serves
    guard: Callable[[Any], None] | None
    function: Any = None  # of the call
    used: int = 0


class Operator(Generic[Call]):
    """Registers `torch.ops.fusewright.<name>`. Calling it with a `call` gives a sequence of results.

    Args:
        call: a named tuple of the arguments, tensors first. Its annotations give the schema.
        outputs: makes every check that shapes, dtypes, devices and options decide, and describes the results. It runs
            once for each shape, and on fake tensors.
        reference: the plain PyTorch. It returns new contiguous tensors.
        package: the operator's folder, which has a module for each backend with a kernel.
        label: the public function's name, for messages and traces.
        results: how many there are, or None if that varies.
        mutates: the tensors that it writes to. Such an operator refuses tensors that require a gradient.
        backward: without one, a backward pass that reaches a result raises.
        check_indices: raises for an index outside its tensor. It runs on a CPU, or with FUSEWRIGHT_CHECK=1.
        guard: gives, once for each shape, a check to make on every call, such as that two tensors do not overlap.
        for_kernels: for a call with tensors in an order that only the `cpu` backend reads, gives the same call in the
            kernels' order, and otherwise None. Only calls on CPU tensors that a kernel is forced on need it.
    """

    def __init__(
        self,
        name: str,
        call: type[Call],
        outputs: Callable[[Call], Sequence[Output]],
        reference: Callable[[Call], Sequence[Tensor]],
        *,
        package: str | None,
        label: str | Callable[[Call], str],
        results: int | None = 1,
        mutates: Sequence[str] = (),
        backward: autograd.Backward[Call] | None = None,
        check_indices: Callable[[Call], None] | None = None,
        guard: Callable[[Call], Callable[[Call], None]] | None = None,
        for_kernels: Callable[[Call], Call | None] | None = None,
    ) -> None:
        assert package is not None
        self.name, self.package, self.results = name, package, results
        self._call: Any = call
        self._outputs, self._reference, self._check_indices, self._guard = outputs, reference, check_indices, guard
        self._for_kernels = for_kernels
        self.label: Callable[[Call], str] = (lambda _: label) if isinstance(label, str) else label
        self._entries: dict[Hashable, _Entry] = {}
        self._recent: dict[Hashable, list[tuple[list[bool], Callable[..., bool], _Entry]]] = {}

        hints = typing.get_type_hints(call, include_extras=True)
        self.tensor_names = tuple(itertools.takewhile(lambda field: hints[field] in _TENSOR_TYPES, hints))
        self._count, self._has_lists = len(self.tensor_names), list[Tensor] in hints.values()
        self._conversions = [_CONVERSIONS.get(hint) for hint in hints.values()][self._count :]
        self._option_types = tuple(hints.values())[self._count :]
        self._required = [field for field, hint in hints.items() if hint is Tensor]
        self._mutated = [self.tensor_names.index(field) for field in mutates]
        marks = {field: f"({letter}!)" for field, letter in zip(mutates, "abcdefgh", strict=False)}
        types = {field: _TENSOR_TYPES[hints[field]].format(marks.get(field, "")) for field in self.tensor_names}
        arguments = ", ".join(f"{types.get(field) or _OPTION_TYPES[hint]} {field}" for field, hint in hints.items())
        returned = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"

        library = autograd.library
        library.define(f"{name}({arguments}) -> {returned}", tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, self._as_kernel(self.run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusewright::{name}", self._as_kernel(self._new_results), lib=library)
        self.op = getattr(torch.ops.fusewright, name).default
        self._gradients = None if mutates else autograd.Gradients(self, call, backward)
        OPERATORS[name] = self

    def _as_kernel(self, function: Callable[[Call], Sequence[Tensor]]) -> Callable[..., Any]:
        def kernel(*arguments: Any) -> Any:
            found = function(self._call._make(arguments))
            return (
                list(found) if self.results is None else tuple(found) if self.results > 1 else next(iter(found), None)
            )

        return kernel

    def tensors(self, call: Call) -> Sequence[Any]:
        """With any lists opened."""
        if not self._has_lists:
            return call[: self._count]
        return [t for field in call[: self._count] for t in (field if isinstance(field, list) else [field])]

    def with_tensors(self, call: Call, tensors: Sequence[Any]) -> Call:
        """The inverse of `tensors`."""
        if self._has_lists:
            rest = iter(tensors)
            tensors = [[next(rest) for _ in f] if isinstance(f, list) else next(rest) for f in call[: self._count]]
        return self._call._make((*tensors, *call[self._count :]))

    def __call__(self, call: Call, wanted: int | None = None) -> Sequence[Tensor]:
        """Skips PyTorch's dispatcher where that would only hand these arguments to `run`.

        If only the first `wanted` results will be read, the others may be scratch, which saves their allocations.
        """
        if is_compiling() or is_observed() or may_have_tangents() or dry_run.state.current:
            return self._through_dispatcher(call)
        given = self.tensors(call) if self._has_lists else call[: self._count]
        first = call[0] if type(call[0]) is Tensor else _first(given)
        if type(first) not in _PLAIN_TYPES or has_mode(first):
            return self._through_dispatcher(call)

        # The quick way to a plan: a sketch of the call picks a few recent ones, and C++ compares the tensors.
        tracking, forced, rest = torch.is_grad_enabled(), backends.state.forced, call[self._count :]
        sketch = forced, _forced_variable(), is_triton_hooked(), tracking, wanted, first.shape, rest, *map(type, given)
        for present, matches, entry in self._recent.get(sketch, ()):
            tensors = [*itertools.compress(given, present)]
            if matches(*tensors) and math.gcd(16, *(addresses := [*map(_address, tensors)])) == 16:
                return self._serve(entry, call, tensors, addresses)

        tensors, is_tracked = [t for t in given if t is not None], False
        for t in tensors:  # a subclass, a lazy negation, or a meta or zero tensor does not hold its values
            if type(t) not in _PLAIN_TYPES or t.is_neg() or (t.data_ptr() == 0 and t.numel()):
                return self._through_dispatcher(call)
            is_tracked = is_tracked or (tracking and t.requires_grad)
        for name in self._required:
            if getattr(call, name) is None:
                return self._through_dispatcher(call)
        if is_tracked:
            return self._gradients.apply(call, given) if self._gradients else self._through_dispatcher(call)
        entry, addresses = self._find(call, given, wanted)
        if entry.used and math.gcd(16, *addresses) == 16 and len(set(map(id, tensors))) == len(tensors):
            if matcher := internals.matcher(tensors):
                recent = [t is not None for t in given], matcher, entry
                self._recent[sketch] = [recent, *self._recent.get(sketch, ())][:MAX_RECENT]
        return self._serve(entry, call, tensors, addresses)

    def _through_dispatcher(self, call: Call) -> Sequence[Tensor]:
        named = {}
        for name, value in zip(self.tensor_names, call, strict=False):
            if self._has_lists and isinstance(value, list):
                named.update({f"{name}[{place}]": each for place, each in enumerate(value)})
            elif value is not None or name in self._required:
                named[name] = value
        checks.tensors(**named)
        checks.no_tangents(**named)
        if self._mutated:
            checks.no_gradients(self.label(call), **named)
        found = self.op(*call)
        return () if self.results == 0 else (found,) if self.results == 1 else found

    def run(self, call: Call) -> Sequence[Tensor]:
        """Below autograd and the dispatcher."""
        if dry_run.state.current:
            return self._dry_run(call, dry_run.state.current)
        given = self.tensors(call)
        entry, addresses = self._find(call, given)
        return self._serve(entry, call, [t for t in given if t is not None], addresses)

    def _find(self, call: Call, given: Sequence[Any], wanted: int | None = None) -> tuple[_Entry, list[int]]:
        """The entry, and the tensors' addresses. Its key holds all that a plan or a compiled kernel may depend on."""
        key: list[Any] = [backends.state.forced, _forced_variable(), is_triton_hooked(), wanted, call[self._count :]]
        addresses = []
        for t in given:
            if t is None:
                key.append(None)
            else:
                addresses.append(address := t.data_ptr())
                key += *t.shape, t.stride(), t.dtype, t.device, address & 15
        if entry := self._entries.get(frozen := tuple(key)):
            return entry, addresses
        if len(self._entries) >= MAX_PLANS:
            newest_last = sorted(self._entries.copy().items(), key=lambda item: item[1].used)
            self._entries, self._recent = dict(newest_last[math.ceil(MAX_PLANS / 4) :]), {}

        def read(plan: Plan) -> Any:
            plan.returned = wanted or plan.returned
            return _program_class()(plan)

        outputs = self._outputs(call)
        if self._for_kernels and (converted := self._converted(call, None)):
            entry = self._converting(self._find(converted, self.tensors(converted), wanted)[0])
        else:
            dispatch, served = self._plan(call, outputs, None, read)
            guard = self._guard and self._guard(call)
            entry = _Entry(dispatch, None, guard, served) if callable(served) else _Entry(dispatch, served, guard)
        self._entries[frozen] = entry
        return entry, addresses

    def _converted(self, call: Call, stand_in: targets.Target | None) -> Call | None:
        """The call in the kernels' order, if a kernel serves it and it is in another."""
        device = _first(self.tensors(call)).device
        if self._for_kernels and (device.type != "cpu" or backends.target_for(self.label(call), device, stand_in)):
            return self._for_kernels(call)
        return None

    def _converting(self, entry: _Entry) -> _Entry:
        """Converts in every call, since the tensors may change between them."""
        convert: Any = self._for_kernels

        def run(call: Call) -> Sequence[Tensor]:
            call = convert(call)
            tensors = [t for t in self.tensors(call) if t is not None]
            return entry.program.run(tensors, [*map(_address, tensors)]) if entry.program else entry.function(call)

        return _Entry(entry.dispatch, None, entry.guard, run)

    def _serve(self, entry: _Entry, call: Call, tensors: list[Tensor], addresses: list[int]) -> Sequence[Tensor]:
        entry.used = next(_clock)
        for trace in backends.state.traces:
            trace.append(entry.dispatch)
        if entry.guard:
            entry.guard(call)
        if self._check_indices and (not entry.program or _check_variable()):
            if checks.indices_wanted(entry.dispatch.backend):
                self._check_indices(call)
        results = entry.program.run(tensors, addresses) if entry.program else entry.function(call)
        if self._mutated:
            torch.autograd.graph.increment_version([call[place] for place in self._mutated if call[place] is not None])
        return results

    def takes_reference(self, device: torch.device) -> bool:
        """Whether plain PyTorch, the reference or the `cpu` backend, serves its calls on this device."""
        dry = dry_run.state.current
        return backends.target_for(self.name, device, dry.target if dry else None) is None

    def forget_plans(self) -> None:
        self._entries, self._recent = {}, {}

    def _plan(
        self, call: Call, outputs: Sequence[Output], target: targets.Target | None, read: Callable[[Plan], Any]
    ) -> tuple[backends.Dispatch, Any]:
        """How the first backend that can serve the call does so, and what `read` makes of its plan.

        The `cpu` backend and the reference have no plan, and give a function of the call.
        """
        label, tensors = self.label(call), self.tensors(call)
        device = _first(tensors).device
        if (target := backends.target_for(label, device, target)) is None:
            if device.type == "cpu" and "cpu" in backends.on_cpu(self.package):
                if (module := backends.load(self.package, "cpu")).unsupported(call) is None:
                    return backends.Dispatch(label, "cpu", "cpu"), autocast.disabled_on_cpu(module.build(call))
            return backends.Dispatch(label, "reference", "reference"), self._reference
        if tuple(map(type, call[self._count :])) != self._option_types:
            options = zip(self._conversions, call[self._count :], strict=True)
            call = self._call._make((*call[: self._count], *[to(each) if to else each for to, each in options]))

        def attempt(name: str, module: Any) -> tuple[backends.Dispatch, Any]:
            plan = Plan(tensors, outputs, target, device)
            described = self.with_tensors(call, plan.inputs)
            config = module.choose(described, target)
            module.build(plan, described, config)
            kernels = "+".join({launch.name: None for launch in plan.launches})
            return backends.Dispatch(label, name, kernels, config), read(plan)

        return backends.first_to_serve(label, self.package, call, target, attempt)

    def _new_results(self, call: Call, zeroed: bool = False) -> list[Tensor]:
        like = _first(self.tensors(call))
        return [
            (like.new_zeros if zeroed else like.new_empty)(shape, dtype=dtype) for shape, dtype in self._outputs(call)
        ]

    def _dry_run(self, call: Call, dry: dry_run.DryRun) -> list[Tensor]:
        outputs = self._outputs(call)
        dispatch, _ = self._plan(self._converted(call, dry.target) or call, outputs, dry.target, dry.read)
        for trace in backends.state.traces:
            trace.append(dispatch)
        if self._guard:
            self._guard(call)(call)
        return self._new_results(call, dry.zeroed)


@functools.cache
def _program_class() -> Any:
    from fusewright.runtime.program import Program

    return Program
