"""flash-linear-attention's calls of the gated delta rule, as `fla.ops.gated_delta_rule` has them in 0.6."""

from typing import Any

import torch
from torch import Tensor

from fusewright import gdn
from fusewright.gdn.chunk.reference import log_decay
from fusewright.gdn.recurrent.api import MAX_TOKENS
from fusewright.runtime import checks

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]


def _is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """Like flash-linear-attention, it ignores the keywords that it does not know."""
    checks.option("head_first", kwargs.get("head_first", False), (False,))
    return bool(state_v_first or kwargs.get("transpose_state_layout"))


def _gates(
    use_gate: bool, a_log: Tensor | None, dt_bias: Tensor | None, use_sigmoid: bool, allow_neg_eigval: bool
) -> dict[str, Any]:
    """As `gdn.chunk` takes them."""
    if use_gate and a_log is None:
        raise ValueError("A_log is None; accepted with use_gate_in_kernel: a tensor")
    if allow_neg_eigval and not use_sigmoid:
        raise ValueError("allow_neg_eigval is True; accepted only with use_beta_sigmoid_in_kernel")
    max_beta = None if not use_sigmoid else 2.0 if allow_neg_eigval else 1.0
    return dict(a_log=a_log if use_gate else None, dt_bias=dt_bias if use_gate else None, max_beta=max_beta)


def _check_state(state: Tensor | None, q: Tensor, v: Tensor, v_first: bool) -> None:
    checks.tensors(q=q, v=v)
    checks.optional_tensors(initial_state=state)
    checks.shape("q", q, "batch", "tokens", "key heads", "key_dim")
    checks.shape("v", v, "batch", "tokens", "value heads", "value_dim")
    dims = (v.shape[3], q.shape[3]) if v_first else (q.shape[3], v.shape[3])
    checks.tensor("initial_state", state, checks.FLOAT_DTYPES, "sequences", v.shape[2], *dims)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn.chunk`, with its backward.

    Args:
        initial_state: [sequences, value heads, K, V], or [..., V, K] with `state_v_first`, which saves two copies.
        cu_seqlens_cpu, chunk_indices: unused, as is `chunk_size`.
        kwargs: `use_gate_in_kernel`, with `A_log` and `dt_bias`.

    Returns:
        out [B, T, value heads, V]; and the final states in fp32 with `output_final_state`, or else None.
    """
    checks.unsupported("context parallelism", cp_context=cp_context)
    v_first = _is_v_first(state_v_first, kwargs)
    _check_state(initial_state, q, v, v_first)
    if initial_state is not None:
        initial_state = (initial_state if v_first else initial_state.mT).float()
    gate = kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
    out, state = gdn.chunk(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, **_gates(*gate, use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )  # fmt: skip
    return out, None if not output_final_state else state if v_first else state.mT.contiguous()


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gdn.recurrent` on a copy of the states; or `gdn.chunk` for over 8 tokens, packed sequences or a gradient.

    Args:
        g, beta: the defaults are no decay, and 1.

    Returns:
        As `chunk_gated_delta_rule` does.
    """
    checks.unsupported("a decay for each channel", gk=gk, gv=gv)
    v_first = _is_v_first(state_v_first, kwargs)
    _check_state(initial_state, q, v, v_first)
    if use_gate_in_kernel and g is None:
        raise ValueError("g is None; accepted with use_gate_in_kernel: a tensor")
    g, beta = v.new_zeros(v.shape[:3]) if g is None else g, v.new_ones(v.shape[:3]) if beta is None else beta
    given = q, k, v, g, beta, initial_state, A_log, dt_bias
    is_tracked = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in given)
    if is_tracked or cu_seqlens is not None or not 1 <= q.shape[1] <= MAX_TOKENS:
        return chunk_gated_delta_rule(
            q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
            use_beta_sigmoid_in_kernel, allow_neg_eigval, v_first, cu_seqlens,
            use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias,
        )  # fmt: skip

    gates = _gates(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        g = log_decay(g.float(), A_log, dt_bias)
    if gates["max_beta"]:
        beta = gates["max_beta"] * beta.float().sigmoid()
    shape = len(q), v.shape[2], *((v.shape[3], q.shape[3]) if v_first else (q.shape[3], v.shape[3]))
    if initial_state is None:
        state = q.new_zeros(shape, dtype=torch.float32)
    else:
        checks.shape("initial_state", initial_state, *shape)
        state = initial_state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    pool = state if v_first else state.mT
    out = gdn.recurrent(q, k, v, g, beta, pool, None, scale=scale, l2norm=use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None
