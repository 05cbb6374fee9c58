"""Runs inline PTX. A register is an array of bits, with an element for each thread.

A thread's pack is taken to be neighbours along the tensor's last axis, and a warp to be 32 packs in a row. The
compiler decides both by the layout, so a layout that breaks this goes unnoticed.
"""

import functools
import re
from types import SimpleNamespace

import numpy
import torch
import triton.language as tl

from support.emulator.values import as_tensor, number, numpy_dtype, rounded, to_array, to_float32, to_tensor

_STATEMENT = re.compile(r"(?:(\w+):\s*)?(?:@(!?)(\w+)\s+)?([\w.:]+)?\s*(.*)", re.DOTALL)
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).half().numpy()
_FLOATS = {"f32": tl.float32, "f16x2": tl.float16, "bf16x2": tl.bfloat16, "f16": tl.float16, "bf16": tl.bfloat16}


def _floats(register, kind):
    dtype = _FLOATS[kind]
    return to_float32(numpy.ascontiguousarray(register).view(numpy_dtype(dtype)), dtype).astype(numpy.float64)


def _arithmetic(function):
    return lambda modifiers, *registers: rounded(
        function(*(_floats(each, modifiers[-1]) for each in registers)), _FLOATS[modifiers[-1]]
    ).view(numpy.uint32)


def _lop3(modifiers, a, b, c, table):
    result = numpy.zeros_like(a)
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(modifiers, low, high, selector):
    places = selector[:, None] >> numpy.arange(0, 16, 4, dtype=numpy.uint32) & 15
    picked = numpy.take_along_axis(numpy.stack([low, high], 1).view(numpy.uint8), places & 7, 1)
    return numpy.where(places < 8, picked, (picked >> 7) * 255).astype(numpy.uint8).view(numpy.uint32)[:, 0]


def _funnel_shift(modifiers, low, high, count):
    both, count = high.astype(numpy.uint64) << 32 | low, count & 31
    return (both >> count if modifiers[0] == "r" else both << count >> 32).astype(numpy.uint32)


def _pack_floats(modifiers, high, low):
    return rounded(numpy.stack([low, high], 1).view(numpy.float32), _FLOATS[modifiers[-2]]).view(numpy.uint32)[:, 0]


def _move(modifiers, a):
    return a[0] & 0xFFFF | a[1] << 16 if isinstance(a, list) else a


def _setp(modifiers, a, b, other=False):
    if modifiers[-1] == "f32":
        a, b = a.view(numpy.float32), b.view(numpy.float32)
    return (a == b if modifiers[0] == "eq" else a != b) | other


def _load_byte(modifiers, addresses, active):
    pointers = to_tensor(addresses, tl.pointer_type(tl.uint8))
    return to_array(tl.load(pointers, to_tensor(active, tl.int1))).astype(numpy.uint32)


def _butterfly(modifiers, values, lanes, *_):
    return values[numpy.arange(len(values)) ^ lanes]


def _transpose(modifiers, pairs):
    return numpy.ascontiguousarray(pairs).view("u2").reshape(-1, 8, 8).swapaxes(1, 2).ravel().view("u4")


def _mma(modifiers, a, b, c):
    """m16n8k16. Thread 4 g + t holds rows g and g + 8 of `a` and `c`, column g of `b`, and the pairs t along them."""
    a = _floats(numpy.stack(a), modifiers[-2]).reshape(2, 2, -1, 8, 8).transpose(2, 1, 3, 0, 4).reshape(-1, 16, 16)
    b = _floats(numpy.stack(b), modifiers[-2]).reshape(2, -1, 8, 8).transpose(1, 0, 3, 2).reshape(-1, 16, 8)
    product = (a @ b).reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
    return list((product + _floats(numpy.stack(c), "f32")).astype(numpy.float32).view(numpy.uint32))


_FLOAT = r"(\.rn)?\.(f32|b?f16x2)"
INSTRUCTIONS = {  # each takes the opcode's modifiers and the source operands
    r"mov\.([bufs]32|b16)": _move,
    r"and\.b(32|64)": lambda modifiers, a, b: a & b,
    r"or\.b32": lambda modifiers, a, b: a | b,
    r"not\.b32": lambda modifiers, a: ~a,
    r"xor\.b32": lambda modifiers, a, b: a ^ b,
    r"shl\.b32": lambda modifiers, a, b: a << b,
    r"shr\.u32": lambda modifiers, a, b: a >> b,
    r"shr\.s32": lambda modifiers, a, b: (a.view(numpy.int32) >> b.view(numpy.int32)).view(numpy.uint32),
    r"shf\.[lr]\.wrap\.b32": _funnel_shift,
    r"bfe\.u32": lambda modifiers, a, first, count: a >> first & (1 << count) - 1,
    r"add\.[su]32": lambda modifiers, a, b: a + b,
    r"sub\.[su]32": lambda modifiers, a, b: a - b,
    r"mul\.lo\.[su]32": lambda modifiers, a, b: a * b,
    r"mul\.hi\.u32": lambda modifiers, a, b: (a.astype(numpy.uint64) * b >> 32).astype(numpy.uint32),
    r"mad\.lo\.[su]32": lambda modifiers, a, b, c: a * b + c,
    r"lop3\.b32": _lop3,
    r"prmt\.b32": _prmt,
    r"setp\.(eq\.[bu]32|ne\.[bu]32|neu\.or\.f32)": _setp,
    r"selp\.[bf]32": lambda modifiers, a, b, condition: numpy.where(condition, a, b),
    r"add" + _FLOAT: _arithmetic(numpy.add),
    r"sub" + _FLOAT: _arithmetic(numpy.subtract),
    r"mul" + _FLOAT: _arithmetic(numpy.multiply),
    r"fma" + _FLOAT: _arithmetic(lambda a, b, c: a * b + c),
    r"rcp\.approx\.ftz\.f32": _arithmetic(numpy.reciprocal),
    r"ex2\.approx(\.ftz)?\.f32": _arithmetic(numpy.exp2),
    r"lg2\.approx(\.ftz)?\.f32": _arithmetic(numpy.log2),
    r"cvt\.rn\.b?f16x2\.f32": _pack_floats,
    r"tanh\.approx\.f32": _arithmetic(numpy.tanh),
    r"cvt\.rn\.f16x2\.e4m3x2": lambda modifiers, pairs: _E4M3[pairs.astype("u2").view("u1")].view("u4"),
    r"ld\.global\.u8": _load_byte,
    r"vote\.sync\.any\.pred": lambda modifiers, votes, _: votes.reshape(-1, 32).any(1).repeat(32),
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": _transpose,
    r"shfl\.sync\.bfly\.b32": _butterfly,
    r"shfl\.sync\.idx\.b32": lambda modifiers, values, lanes, *_: values[numpy.arange(len(values)) & ~31 | lanes & 31],
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32": _mma,
    r"(cp\.async\.bulk\.)?prefetch\..*|setmaxnreg\..*": None,  # no result depends on these
    r"barrier\.cluster\..*": None,  # blocks run one by one, so only a cluster's last may rely on it
}
CLUSTER_SIZE = 1  # that a kernel sees, as under Triton's own launcher


@functools.cache
def _instruction(opcode):
    for pattern, function in INSTRUCTIONS.items():
        if re.fullmatch(pattern, opcode):
            return function
    raise NotImplementedError(f"the emulator has no stand-in for the PTX instruction {opcode}; add one to {__name__}")


@functools.cache
def _parse(asm):
    """Each statement's label, whether its predicate is negated, that predicate, its opcode and its operands."""
    asm = re.sub(r"^\{(.*)\}$", r"\1", asm.strip(), flags=re.DOTALL)
    statements = [_STATEMENT.fullmatch(text.strip()).groups() for text in asm.split(";")]
    return [(*start, re.findall(r"\{[^}]*\}|[^\s,\[\]]+", operands)) for *start, operands in statements]


def _run(asm, registers, threads):
    def read(operand):
        if operand.startswith("{"):
            return [read(each) for each in re.findall(r"[^\s,{}]+", operand)]
        if operand in registers:
            return registers[operand]
        if operand.startswith("%nctaid."):
            bits = number(tl.num_programs("xyz".index(operand[-1])))
        elif operand == "%cluster_nctarank":
            bits = CLUSTER_SIZE
        elif re.fullmatch(r"\d+\.\d*", operand):
            bits = int(numpy.float32(operand).view(numpy.uint32))
        else:
            bits = int(operand.replace("0f", "0x", 1) if operand.startswith("0f") else operand, 0)
        return numpy.full(threads, bits % 2**32, numpy.uint32)

    running, skipping = numpy.ones(threads, bool), {}
    for label, negated, predicate, opcode, operands in _parse(asm):
        running = running | skipping.pop(label, False)
        active = running & (registers[predicate] != bool(negated)) if predicate else running
        if opcode in (None, ".reg") or (opcode.startswith("st.") and not active.any()):
            continue
        if opcode.startswith("bra"):  # forwards
            skipping[operands[0]], running = active, running & ~active
        elif function := _instruction(opcode):
            sources = [read(each) for each in operands[1:]] + [active] * opcode.startswith("ld.")
            result, names = function(opcode.split(".")[1:], *sources), re.findall(r"[^\s,{}]+", operands[0])
            if not isinstance(result, list):
                result = [result] if len(names) == 1 else [result & 0xFFFF, result >> 16]
            for name, value in zip(names, result, strict=True):
                registers[name] = numpy.where(active, value, registers.get(name, value))


def _registers(array, pack):
    """As rows. Narrow elements share a register, the first in its low bits."""
    packs = numpy.ascontiguousarray(array).reshape(-1, pack)
    return list(packs.view(numpy.uint64 if array.itemsize == 8 else numpy.uint32).T.copy())


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    asm, constraints, pack = getattr(asm, "value", asm), getattr(constraints, "value", constraints), number(pack)
    arrays = numpy.broadcast_arrays(*(to_array(as_tensor(each)) for each in args))
    shape = arrays[0].shape if arrays else ()
    threads, dtypes = int(numpy.prod(shape)) // pack, dtype if isinstance(dtype, tuple) else (dtype,)
    counts = [pack * each.primitive_bitwidth // 32 for each in dtypes]
    given = [numpy.zeros(threads, numpy.uint32)] * sum(counts) + [row for a in arrays for row in _registers(a, pack)]
    registers = {}
    for place, (constraint, register) in enumerate(zip(constraints.split(","), given, strict=True)):
        registers[f"${constraint if constraint.isdigit() else place}"] = register  # a digit ties it to that result

    _run(asm, registers, threads)
    rows = (registers[f"${place}"] for place in range(sum(counts)))
    packs = [numpy.stack([next(rows) for _ in range(count)], 1) for count in counts]
    results = [to_tensor(p.view(numpy_dtype(each)).reshape(shape), each) for p, each in zip(packs, dtypes, strict=True)]
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def create_inline_asm(builder, asm, constraints, handles, types, is_pure, pack):
    """For the interpreter's builder, which plain Triton's `inline_asm_elementwise` calls."""
    args = [to_tensor(handle.data, handle.dtype.scalar) for handle in handles]
    results = inline_asm_elementwise(asm, constraints, args, tuple(each.scalar for each in types), is_pure, pack)
    return SimpleNamespace(get_result=lambda place: results[place].handle)
