"""Runs the `hopper` and `ampere` kernels' source on the CPU, on top of Triton's interpreter. It needs Triton.

Warp roles are threads that take turns in a random order. Copies land late, and a WGMMA reads its operands both when it
starts and when it is waited for. So a wrong barrier phase, byte count, wait or fence shows as a deadlock, an error or
NaN. Inline assembly runs as it is written, in `ptx`, in Gluon and in plain Triton.

It knows nothing of layouts, register counts, the threads within a role, or PDL: kernels and blocks run one by one.
"""

import functools
import random
import re
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy
import torch
import triton
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder

from fusewright.harness import checking
from fusewright.harness.inputs import Inputs
from fusewright.runtime import backends, kernels, program
from fusewright.runtime.operator import OPERATORS
from fusewright.runtime.plan import parameters
from fusewright.runtime.target import SM_86, SM_90
from support.emulator import gluon, ptx
from support.emulator.block import Block
from support.emulator.faults import FAULTS
from support.emulator.values import as_tensor

TARGETS = {"hopper": SM_90, "ampere": SM_86}


@contextmanager
def _replacing(replacement_of):
    """Goes through the globals of the package's modules by value, so that no module or function is named here."""
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("fusewright.")]
    found = [(names, name, value, replacement_of(value)) for names in modules for name, value in names.items()]
    found = [each for each in found if each[-1] is not None]
    for names, name, _, replacement in found:
        names[name] = replacement
    try:
        yield
    finally:
        for names, name, value, _ in found:
            names[name] = value


@triton.jit
def _enter(variables, PROGRAM: tl.constexpr):
    PROGRAM(variables)


def _plain(value):
    """Python runs the source, and there `x is None` and `len(x)` do not see through a constexpr."""
    if isinstance(value, tuple | tl.tuple):
        return getattr(value, "_make", tuple)([_plain(each) for each in value])
    return _plain(value.value) if isinstance(value, tl.constexpr) else value


@functools.cache
def _read_as_tensors(function, source):
    named = enumerate(parameters(function).items())
    return [at for at, (name, constant) in named if not constant and re.search(rf"\b{name}\.(dtype|to)\b", source)]


def _call(function, *given, **named):
    """The compiler makes a tensor of a counter. Here it stays a number, until a function reads it as a tensor."""
    given = list(given)
    for place in _read_as_tensors(function.fn, function.src):
        if place < len(given) and type(_plain(given[place])) is int:
            given[place] = as_tensor(given[place])
    return function.fn(*given, **named)


def _through_blocks(launch, arguments, seeds):
    """A launch that the interpreter takes, with its arguments. Each of its programs is a block of the Gluon kernel."""
    given = list(zip(arguments, parameters(launch.kernel.fn).values(), strict=True))

    def run_block(variables):
        rest = iter(variables)
        own = [_plain(value) if is_constexpr else next(rest) for value, is_constexpr in given]
        Block(seeds.random()).run(launch.kernel.fn, own, launch.options["num_warps"])

    variables = tuple(value for value, is_constexpr in given if not is_constexpr)
    return launch._replace(kernel=_enter), [variables, run_block]


def _forget_plans():
    for operator in OPERATORS.values():
        operator.forget_plans()


@contextmanager
def emulating(seed=0, fault=None, num_sms=2, target=None):
    """Inside, forcing the hopper or the ampere backend runs its kernels here. It needs TRITON_INTERPRET=1.

    They are built for `target`, or else for the backend's own in `TARGETS`, with `num_sms` SMs.
    `fault` names one of `FAULTS`, which every kernel then has.
    """
    seeds = random.Random(seed)
    faults = {id(FAULTS[fault][0]): FAULTS[fault][1]} if fault else {}
    target_for, interpret, descriptor = backends.target_for, program.interpret, kernels.descriptor

    def emulated_target(operator, device, stand_in=None):
        if stand_in is None and backends.forced() in TARGETS:
            stand_in = (target or TARGETS[backends.forced()])._replace(num_sms=num_sms)
        return target_for(operator, device, stand_in)

    def emulate(launch, arguments):
        if isinstance(launch.kernel, GluonJITFunction):
            launch, arguments = _through_blocks(launch, arguments, seeds)
        with _replacing(lambda value: gluon.stand_in(value, faults)):
            interpret(launch, arguments)

    with ExitStack() as stack:
        for owner, name, value in [
            (backends, "target_for", emulated_target),
            (program, "interpret", emulate),
            (kernels, "descriptor", lambda base, tma: gluon.Descriptor(descriptor(base, tma))),
            (GluonJITFunction, "__call__", _call),
            (InterpreterBuilder, "create_inline_asm", ptx.create_inline_asm),
            # As on a GPU, these drop a NaN. Triton 3.6's interpreter keeps it.
            (InterpreterBuilder, "create_minnumf", lambda builder, a, b: builder.binary_op(a, b, numpy.fmin)),
            (InterpreterBuilder, "create_maxnumf", lambda builder, a, b: builder.binary_op(a, b, numpy.fmax)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(mock.patch.object(tl.block_type, "layout", gluon.LAYOUT, create=True))
        _forget_plans()
        stack.callback(_forget_plans)
        yield


def check(case, backend="hopper", **options):
    """Runs a check case of the harness. Returns what the emulator or the comparison found, or None, and the calls."""
    trial = case(Inputs(torch.device("cpu")))
    with emulating(**options), backends.backend(backend), backends.trace() as calls:
        try:
            return checking.attempt(trial)[1].problem, calls
        except InterpreterError as error:
            if not isinstance(error.__cause__, AssertionError):
                raise
            return str(error.__cause__), calls


def catches(fault, case, **options):
    """A race shows only in some orders of the roles, so this tries a few."""
    return any(check(case, seed=seed, fault=fault, **options)[0] for seed in range(4))
