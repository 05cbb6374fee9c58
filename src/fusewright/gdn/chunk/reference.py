"""The gated delta rule in plain PyTorch: the specification, and the CPU path.

`recurrence` is the definition, token by token. `chunked` gives the same with matrix products. For a chunk of tokens,
with G the running sum of g, D[i, j] = exp(G[i] − G[j]) for i ≥ j, and S [V, K] the state before it:

    T = inverse(I + strictly_lower(beta · K Kᵀ · D))
    U = T (beta · (V − exp(G) · K Sᵀ))
    O = exp(G) · Q Sᵀ + (Q Kᵀ · D) U
    S = exp(G[−1]) · S + Uᵀ (exp(G[−1] − G) · K)
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from fusewright.gdn.chunk.api import Call, Chunk, ChunkBackward

CHUNK = 64
L2NORM_EPS = 1e-6
MIN_LOG_DECAY = -30.0  # a lower g would spoil the running sum for later tokens; exp(−30) is 1e-13

# From q, k [B, H, T, K], v [B, H, T, V], g, beta [B, H, T] and a state [B, H, V, K], to the output and the next state.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def l2norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2NORM_EPS).rsqrt()


def log_decay(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """In g's dtype."""
    if a_log is None:
        return g
    return -a_log.to(g.dtype).exp() * F.softplus(g if dt_bias is None else g + dt_bias.to(g.dtype))


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outs = []
    for query, key, value, decay, weight in zip(*(t.unbind(2) for t in (q, k, v, g.exp(), beta)), strict=True):
        state = state * decay[..., None, None]
        update = weight[..., None, None] * (value[..., None] - state @ key[..., None])
        state = state + update * key[..., None, :]
        outs.append((state @ query[..., None])[..., 0])
    return torch.stack(outs, 2), state


def chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outs, tensors = [], (q, k, v, g.clamp(min=MIN_LOG_DECAY)[..., None], beta[..., None])
    for q, k, v, g, beta in zip(*(t.split(CHUNK, 2) for t in tensors), strict=True):
        sums = g.cumsum(2)
        decays, from_start, to_end = (sums - sums.mT).tril().exp().tril(), sums.exp(), (sums[:, :, -1:] - sums).exp()
        errors = beta * (v - from_start * (k @ state.mT))
        updates = torch.linalg.solve_triangular(beta * (k @ k.mT) * decays, errors, upper=False, unitriangular=True)
        outs.append(from_start * (q @ state.mT) + ((q @ k.mT) * decays) @ updates)
        state = from_start[:, :, -1:] * state + updates.mT @ (to_end * k)
    return torch.cat(outs, 2), state


def evaluate(call: "Call", rule: Rule = chunked) -> tuple[Tensor, Tensor]:
    """The output and the final states, both in fp32, or in fp64 if q is. Differentiable."""
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = call.q.shape, call.v.shape[2:]

    def run(start: int, stop: int, state: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = (t[:, start:stop].to(dtype) for t in (call.q, call.k, call.v, call.g, call.beta))
        if start == stop:
            return v, state
        q, k = (l2norm(q), l2norm(k)) if call.l2norm else (q, k)
        q, k = (t.repeat_interleave(heads // key_heads, 2) for t in (q * call.scale, k))
        g, beta = log_decay(g, call.a_log, call.dt_bias), call.max_beta * beta.sigmoid() if call.max_beta else beta
        out, state = rule(*(t.transpose(1, 2) for t in (q, k, v, g, beta)), state)  # type: ignore[call-arg]
        return out.transpose(1, 2), state

    bounds = None if call.cu_seqlens is None else call.cu_seqlens.tolist()
    shape = batch if bounds is None else len(bounds) - 1, heads, value_dim, key_dim
    initial = call.q.new_zeros(shape, dtype=dtype) if call.initial_state is None else call.initial_state.to(dtype)
    if bounds is None:
        return run(0, tokens, initial)
    results = [run(*span, initial[n : n + 1]) for n, span in enumerate(itertools.pairwise(bounds))]
    before, after = (initial.new_zeros(1, count, heads, value_dim) for count in (bounds[0], tokens - bounds[-1]))
    out = torch.cat([before, *(out for out, _ in results), after], 1)
    return out, torch.cat([initial[:0], *(state for _, state in results)])


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def forward(call: "Chunk") -> tuple[Tensor, Tensor]:
    with torch.autocast(call.q.device.type, enabled=False):
        out, state = evaluate(call)
    return _fresh(out, call.v.dtype), _fresh(state, state.dtype)


def backward(call: "ChunkBackward") -> list[Tensor]:
    """The gradients of q, k, v, g and beta, then of those that the call has of initial_state, a_log and dt_bias."""
    from fusewright.gdn.chunk.api import differentiable

    # An operator runs with autograd shut out. Leaving inference mode lets it back in.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(call.q.device.type, enabled=False):
        leaves: dict[str, Any] = {name: t.detach().requires_grad_() for name, t in differentiable(call).items()}
        pairs = zip(evaluate(call._replace(**leaves)), (call.d_out, call.d_state), strict=True)
        # With no tokens or no sequences, a result may depend on nothing.
        used = [
            (result, given.to(result.dtype)) for result, given in pairs if given is not None and result.requires_grad
        ]
        results, incoming = [result for result, _ in used], [given for _, given in used]
        found = torch.autograd.grad(results, [*leaves.values()], incoming, materialize_grads=True)
    return [_fresh(gradient, leaf.dtype) for gradient, leaf in zip(found, leaves.values(), strict=True)]
