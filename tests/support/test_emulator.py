"""The emulator says what it lacks. The families' tests show what it can do."""

import numpy
import pytest
import torch

from fusewright.runtime.target import has_triton, interpreting

if not (has_triton() and interpreting()):
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia import hopper

from support import emulator
from support.emulator import gluon, ptx
from support.emulator.values import to_array, to_tensor


def test_an_unknown_ptx_instruction_is_named():
    with pytest.raises(NotImplementedError, match="no stand-in for the PTX instruction popc.b32"):
        ptx.inline_asm_elementwise("popc.b32 $0, 7;", "=r", [], gluon.gl.int32, True, 1)


def test_an_unknown_gluon_function_is_named():
    with pytest.raises(NotImplementedError, match="no stand-in for .*invalidate"):
        gluon.stand_in(hopper.mbarrier, {}).invalidate(None)


@pytest.mark.parametrize(
    "asm, expected",
    [
        ("prmt.b32 $0, $1, 0, 0xB890;", 0xFF_00_FF_21),  # selectors from 8 spread a byte's sign
        ("shf.r.wrap.b32 $0, $1, 15, 4;", 0xF876_5C32),
        ("{ .reg .b16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {b, a}; }", 0xC321_8765),
        ("cvt.rn.bf16x2.f32 $0, 1.0, 2.0;", 0x3F80_4000),
    ],
)
def test_ptx_moves_bits_as_a_gpu_does(asm, expected):
    given = to_tensor(numpy.array([0x8765_C321], numpy.uint32), tl.uint32)
    assert to_array(ptx.inline_asm_elementwise(asm, "=r,r", [given], tl.uint32, True, 1)) == [expected]


@triton.jit
def _swap_halves(pointer):
    places = pointer + tl.arange(0, 4)
    tl.store(
        places, tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x1032;", "=r,r", [tl.load(places)], tl.int16, True, 2)
    )


def test_plain_triton_runs_its_assembly():
    values = torch.arange(4, dtype=torch.int16)
    with emulator.emulating():
        _swap_halves[(1,)](values)
    assert values.tolist() == [1, 0, 3, 2]
