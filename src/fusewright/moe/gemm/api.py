"""GEMMs with packed weights.

x is bf16, fp16 or fp32, with any strides, and gives the output its dtype; autocast casts it as for `nn.Linear`.
Gradients flow to x and to the routing weights. Biases are frozen, like the packed weights.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.moe import cpu_layout
from fusewright.moe.gemm import reference
from fusewright.moe.weight import PackedWeight, check_mlp_weights, check_storage, check_weight, for_kernels
from fusewright.runtime import autocast, checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_EXPERTS = 2048  # in one table; the grouping keeps a count for each in registers
MAX_TOP_K = 1024
MAX_PAIRS = 2**28  # the grouping counts padded rows in 32 bits


class Matrix(NamedTuple):
    codes: Any
    factors: Any
    bias: Any


class LinearCall(NamedTuple):
    """`linear` or `indexed_linear`. Only gradients use `transposed`, or ids [T, k], which give T × k rows."""

    x: Tensor
    expert_ids: Tensor | None
    expert_map: Tensor | None
    codes: Tensor
    factors: Tensor
    bias: Tensor | None
    rows: int
    columns: int
    transposed: bool
    dtype: torch.dtype

    @property
    def matrices(self) -> list[Matrix]:
        return [Matrix(self.codes, self.factors, self.bias)]


class MlpCall(NamedTuple):
    """`experts`, or without weights `indexed_mlp`."""

    x: Tensor
    expert_ids: Tensor
    weights: Tensor | None
    expert_map: Tensor | None
    gate_codes: Tensor
    gate_factors: Tensor
    gate_bias: Tensor | None
    up_codes: Tensor
    up_factors: Tensor
    up_bias: Tensor | None
    down_codes: Tensor
    down_factors: Tensor
    down_bias: Tensor | None
    hidden: int
    inner: int
    activation: str
    keep_fp16: bool

    @property
    def matrices(self) -> list[Matrix]:
        return [
            Matrix(self.gate_codes, self.gate_factors, self.gate_bias),
            Matrix(self.up_codes, self.up_factors, self.up_bias),
            Matrix(self.down_codes, self.down_factors, self.down_bias),
        ]


Call = LinearCall | MlpCall


def inner_dtype(dtype: torch.dtype, keep_fp16: bool = False) -> torch.dtype:
    """Of what passes between kernels. fp16 is more precise, but may overflow where the final result need not."""
    return torch.bfloat16 if dtype == torch.float16 and not keep_fp16 else dtype


def _check_matrix(name: str, bias_name: str, x: Tensor, matrix: Matrix, *shape: int) -> None:
    codes, factors, bias = matrix
    check_storage(name, codes, factors, *(1, *shape)[-3:])
    if bias is not None:
        checks.dtype(bias_name, bias, checks.FLOAT_DTYPES)
        checks.shape(bias_name, bias, *shape[:-1])
    checks.same_device(**{"x": x, name: codes, f"{name}.factors": factors, bias_name: bias})


def _check_routing(x: Tensor, ids: Tensor, expert_map: Tensor | None, experts: int, several: bool) -> None:
    checks.tensors(expert_ids=ids)
    checks.dtype("expert_ids", ids, checks.INDEX_DTYPES)
    checks.shape("expert_ids", ids, x.shape[0], *(("top_k",) if several else ()))
    checks.integer("the number of experts", experts, 1, MAX_EXPERTS)
    if several:
        checks.integer("the number of experts for a token", ids.shape[1], 0, MAX_TOP_K)
    if expert_map is not None:
        checks.dtype("expert_map", expert_map, checks.INDEX_DTYPES)
        checks.shape("expert_map", expert_map, "ids")
    checks.same_device(x=x, expert_ids=ids, expert_map=expert_map)
    checks.integer("the size of expert_ids", ids.numel(), 0, MAX_PAIRS)


def _linear_outputs(call: LinearCall) -> list[Output]:
    x, ids = call.x, call.expert_ids
    depth, width = (call.rows, call.columns) if call.transposed else (call.columns, call.rows)
    if ids is None and (x.dim() == 0 or x.shape[-1] != depth):
        raise ValueError(f"x has shape {list(x.shape)}; accepted: [..., {depth}]")
    checks.dtype("x", x, checks.FLOAT_DTYPES)
    checks.integer("the number of rows in x", math.prod(x.shape[:-1]), 0, MAX_PAIRS)
    if ids is None:
        _check_matrix("weight", "bias", x, call.matrices[0], call.rows, call.columns)
        return [Output((*x.shape[:-1], width), call.dtype)]
    checks.shape("x", x, "rows", depth)
    _check_matrix("weight", "bias", x, call.matrices[0], call.codes.shape[0], call.rows, call.columns)
    _check_routing(x, ids, call.expert_map, call.codes.shape[0], ids.dim() == 2)
    return [Output((ids.numel(), width), call.dtype)]


def _mlp_outputs(call: MlpCall) -> list[Output]:
    x, experts, (gate, up, down) = call.x, call.gate_codes.shape[0], call.matrices
    checks.option("activation", call.activation, reference.ACTIVATIONS)
    checks.dtype("x", x, checks.FLOAT_DTYPES)
    checks.shape("x", x, "tokens", call.hidden)
    _check_matrix("gate", "gate_bias", x, gate, experts, call.inner, call.hidden)
    _check_matrix("up", "up_bias", x, up, experts, call.inner, call.hidden)
    _check_matrix("down", "down_bias", x, down, experts, call.hidden, call.inner)
    _check_routing(x, call.expert_ids, call.expert_map, experts, call.weights is not None)
    if call.weights is not None:
        checks.dtype("weights", call.weights, checks.FLOAT_DTYPES)
        checks.shape("weights", call.weights, *call.expert_ids.shape)
        checks.same_device(x=x, weights=call.weights)
    return [Output(x.shape, x.dtype)]


def _check_indices(call: Call) -> None:
    """Any id outside the table means no expert. In a map, and under FUSEWRIGHT_CHECK, only the usual two marks do."""
    experts = len(call.matrices[0].codes)
    if call.expert_ids is not None and checks.indices_wanted():
        checks.within("expert_ids", call.expert_ids, -1, experts if call.expert_map is None else len(call.expert_map))
    if call.expert_map is not None:
        checks.within("expert_map", call.expert_map, -1, experts)


def _linear_reference(call: LinearCall) -> list[Tensor]:
    x, ids, experts = call.x.contiguous(), call.expert_ids, len(call.codes)
    table = PackedWeight(call.codes, call.factors, (experts, call.rows, call.columns))
    if ids is None:
        return [reference.linear(x, table[0], call.bias, transposed=call.transposed).to(call.dtype)]
    slots = reference.slots_of(ids, call.expert_map, experts).flatten()
    x = x.repeat_interleave(ids.shape[1], 0) if ids.dim() == 2 else x
    return [reference.indexed_linear(x, table, slots, call.bias, transposed=call.transposed).to(call.dtype)]


def _mlp_reference(call: MlpCall) -> list[Tensor]:
    x, experts, biases = call.x, len(call.gate_codes), [matrix.bias for matrix in call.matrices]
    gate = PackedWeight(call.gate_codes, call.gate_factors, (experts, call.inner, call.hidden))
    up = PackedWeight(call.up_codes, call.up_factors, gate.shape)
    down = PackedWeight(call.down_codes, call.down_factors, (experts, call.hidden, call.inner))
    slots = reference.slots_of(call.expert_ids, call.expert_map, experts)
    if call.weights is None:
        return [reference.indexed_mlp(x, gate, up, down, slots, call.activation, biases).to(x.dtype)]
    return [reference.experts(x, gate, up, down, slots, call.weights, call.activation, biases).to(x.dtype)]


def _linear_for_kernels(call: LinearCall) -> LinearCall | None:
    if not cpu_layout.holds(call.codes):
        return None
    codes, factors = for_kernels(call.codes, call.factors, call.rows, call.columns)
    return call._replace(codes=codes, factors=factors)


def _mlp_for_kernels(call: MlpCall) -> MlpCall | None:
    if not any(cpu_layout.holds(matrix.codes) for matrix in call.matrices):
        return None
    fields: dict[str, Any] = {}
    for name, (codes, factors, _) in zip(("gate", "up", "down"), call.matrices, strict=True):
        shape = (call.hidden, call.inner) if name == "down" else (call.inner, call.hidden)
        fields[f"{name}_codes"], fields[f"{name}_factors"] = for_kernels(codes, factors, *shape)
    return call._replace(**fields)


def _linear_backward(saved: Saved[LinearCall], gradients: Sequence[Any]) -> dict[str, Tensor | None]:
    call, ids = saved.call, saved.call.expert_ids
    call = call._replace(x=gradients[0], transposed=not call.transposed, dtype=saved.needed["x"])
    if ids is None or ids.dim() == 1:
        return {"x": _linear(call)[0]}
    return {"x": _linear(call._replace(expert_ids=ids.flatten()))[0].unflatten(0, ids.shape).sum(1)}


def _mlp_backward(saved: Saved[MlpCall], gradients: Sequence[Any]) -> dict[str, Tensor | None]:
    """Recomputes gate and up, so a forward pass keeps nothing but its inputs."""
    call, (gradient,), (gate, up, down) = saved.call, gradients, saved.call.matrices
    ids = call.expert_ids[:, None] if call.weights is None else call.expert_ids

    def gemm(x: Tensor, ids: Tensor, matrix: Matrix, transposed: bool, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, columns = (call.hidden, call.inner) if matrix is down else (call.inner, call.hidden)
        return _linear(LinearCall(
            x=x, expert_ids=ids, expert_map=call.expert_map,
            codes=matrix.codes, factors=matrix.factors, bias=None if transposed else matrix.bias,
            rows=rows, columns=columns, transposed=transposed, dtype=dtype,
        ))[0]  # fmt: skip

    gates, ups = (gemm(call.x, ids, matrix, transposed=False) for matrix in (gate, up))
    to_inner = gemm(gradient, ids, down, transposed=True)
    found: dict[str, Tensor | None] = {}
    if "weights" in saved.needed:
        to_weights = (to_inner * reference.activate(gates, ups, call.activation)).sum(1).view(ids.shape)
        slots = reference.slots_of(ids, call.expert_map, down.codes.shape[0])
        if down.bias is not None:
            to_weights = to_weights + (down.bias[slots] * gradient[:, None].float()).sum(2)
        found["weights"] = torch.where(slots >= 0, to_weights, 0.0).to(saved.needed["weights"])
    if "x" in saved.needed:
        between = inner_dtype(call.x.dtype)
        to_inner = to_inner if call.weights is None else to_inner * call.weights.reshape(-1, 1)
        to_gate_and_up = reference.activate_backward(to_inner, gates, ups, call.activation)
        through_gate, through_up = (
            gemm(rows.to(between), ids.flatten(), matrix, True, between)
            .unflatten(0, ids.shape)
            .sum(1, dtype=torch.float32)
            for rows, matrix in zip(to_gate_and_up, (gate, up), strict=True)
        )
        found["x"] = (through_gate + through_up).to(call.x.dtype)
    return found


_linear: Operator[LinearCall] = Operator(
    "moe_linear",
    LinearCall,
    _linear_outputs,
    _linear_reference,
    package=__package__,
    label=lambda call: "moe.linear" if call.expert_ids is None else "moe.indexed_linear",
    backward=Backward(_linear_backward, saves=("expert_ids", "expert_map", "codes", "factors")),
    check_indices=_check_indices,
    for_kernels=_linear_for_kernels,
)
_mlp = Operator(
    "moe_mlp",
    MlpCall,
    _mlp_outputs,
    _mlp_reference,
    package=__package__,
    label=lambda call: "moe.indexed_mlp" if call.weights is None else "moe.experts",
    backward=Backward(_mlp_backward, saves=MlpCall._fields),
    check_indices=_check_indices,
    for_kernels=_mlp_for_kernels,
)


def _check_frozen(**biases: Tensor | None) -> None:
    checks.tensors(**{name: bias for name, bias in biases.items() if bias is not None})
    checks.no_gradients("a product with packed weights", **biases)


def _call_linear(
    x: Tensor, weight: PackedWeight, ids: Tensor | None, bias: Tensor | None, expert_map: Tensor | None
) -> Tensor:
    if bias is not None:
        _check_frozen(bias=bias)
    x, shape = autocast.cast(x), weight.shape
    call = LinearCall(x, ids, expert_map, weight.codes, weight.factors, bias, shape[-2], shape[-1], False, x.dtype)
    return _linear(call)[0]


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """x [..., K] times the transpose of `weight` [N, K], plus `bias` [N]. Returns [..., N]."""
    if not isinstance(x, Tensor):
        checks.tensors(x=x)
    check_weight("weight", weight, "N", "K")
    return _call_linear(x, weight, None, bias, None)


def linear_gradient(gradient: Tensor, weight: PackedWeight) -> Tensor:
    """That of `linear`'s x, for a backward pass that is written by hand: `gradient` [..., N] times `weight` [N, K]."""
    rows, columns = weight.shape
    call = LinearCall(gradient, None, None, weight.codes, weight.factors, None, rows, columns, True, gradient.dtype)
    return _linear(call)[0]


def indexed_linear(
    x: Tensor, weight: PackedWeight, expert_ids: Tensor, *, bias: Tensor | None = None, expert_map: Tensor | None = None
) -> Tensor:
    """Row p of x times the transposed matrix of expert `expert_ids[p]`.

    Args:
        x: [P, K].
        weight: [E, N, K].
        expert_ids: int32 or int64 [P], in any order. An id outside the table gives a row of zeros.
        bias: [E, N].
        expert_map: as in `experts`.

    Returns:
        [P, N].
    """
    checks.tensors(x=x, expert_ids=expert_ids)
    checks.optional_tensors(expert_map=expert_map)
    check_weight("weight", weight, "E", "N", "K")
    checks.shape("expert_ids", expert_ids, "rows")
    return _call_linear(x, weight, expert_ids, bias, expert_map)


def _call_mlp(
    x: Tensor, gate: PackedWeight, up: PackedWeight, down: PackedWeight, ids: Tensor, weights: Tensor | None,
    activation: str, gate_bias: Tensor | None, up_bias: Tensor | None, down_bias: Tensor | None,
    expert_map: Tensor | None, keep_fp16: bool,
) -> Tensor:  # fmt: skip
    if not isinstance(x, Tensor) or expert_map is not None:
        checks.tensors(x=x)
        checks.optional_tensors(expert_map=expert_map)
    checks.option("activation", activation, reference.ACTIVATIONS)
    check_mlp_weights(gate, up, down)
    if gate_bias is not None or up_bias is not None or down_bias is not None:
        _check_frozen(gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias)
    return _mlp(MlpCall(  # keywords would double the time that this takes
        autocast.cast(x), ids, weights, expert_map, gate.codes, gate.factors, gate_bias, up.codes, up.factors, up_bias,
        down.codes, down.factors, down_bias, gate.shape[2], gate.shape[1], activation, bool(keep_fp16),
    ))[0]  # fmt: skip


def indexed_mlp(
    x: Tensor, gate: PackedWeight, up: PackedWeight, down: PackedWeight, expert_ids: Tensor,
    *, activation: str = "silu", gate_bias: Tensor | None = None, up_bias: Tensor | None = None,
    down_bias: Tensor | None = None, expert_map: Tensor | None = None, keep_fp16: bool = False,
) -> Tensor:  # fmt: skip
    """down(activation(gate(x)) * up(x)) for each row of x [P, H], by expert `expert_ids[p]`. Returns [P, H].

    An id outside the table gives a row of zeros. The other arguments are as in `experts`.
    """
    return _call_mlp(
        x, gate, up, down, expert_ids, None, activation, gate_bias, up_bias, down_bias, expert_map, keep_fp16
    )


def experts(
    x: Tensor, gate: PackedWeight, up: PackedWeight, down: PackedWeight, expert_ids: Tensor, weights: Tensor,
    *, activation: str = "silu", gate_bias: Tensor | None = None, up_bias: Tensor | None = None,
    down_bias: Tensor | None = None, expert_map: Tensor | None = None, keep_fp16: bool = False,
) -> Tensor:  # fmt: skip
    """For each token, the weighted sum of its experts' down(activation(gate(x)) * up(x)).

    Args:
        x: [T, H].
        gate, up: [E, I, H]. Each of the three matrices has its own bits, group size and mode.
        down: [E, H, I].
        expert_ids: int32 or int64 [T, k]. An id outside the table adds nothing, and a repeated one counts each time.
        weights: [T, k] in bf16, fp16 or fp32. They are applied in fp32, after the down projection.
        activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "clamped_swiglu".
        gate_bias, up_bias: [E, I].
        down_bias: [E, H].
        expert_map: int32 or int64 [ids]. Id i then means expert `expert_map[i]` of the table, or none if that is -1.
            An entry past the table raises on the CPU, and gives NaN for the tokens that use it on a GPU.
        keep_fp16: with fp16 x, the values between kernels are fp16 and not bf16. That is more precise, but an inner
            value or an expert's output beyond fp16's range then overflows.

    Returns:
        [T, H].
    """
    if not isinstance(weights, Tensor):
        checks.tensors(weights=weights)
    return _call_mlp(
        x, gate, up, down, expert_ids, weights, activation, gate_bias, up_bias, down_bias, expert_map, keep_fp16
    )
