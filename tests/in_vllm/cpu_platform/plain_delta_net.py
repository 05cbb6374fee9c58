"""A delta net's convolution and rule, a token at a time, in place of vLLM's compiled operator."""

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import _resolve_layer_name


def delta_net(mixed_qkv, b, a, out, layer_name):
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    if context.attn_metadata is None:
        return
    layer, step = context.no_compile_layers[name], context.attn_metadata[name]
    taps, states = layer.conv1d.weight.flatten(1), vars(layer).setdefault("plain_states", {})
    decays = (-layer.A_log.exp() * functional.softplus(a + layer.dt_bias)).exp()
    starts = step.non_spec_query_start_loc.tolist()
    for request, slot in enumerate(step.non_spec_state_indices_tensor.tolist()):
        if step.has_initial_state is not None and not step.has_initial_state[request]:
            states.pop(slot, None)
        recent, state = states.get(slot, (torch.zeros_like(taps), torch.zeros(*out.shape[1:], layer.head_k_dim)))
        for token in range(starts[request], starts[request + 1]):
            recent = torch.cat([recent[:, 1:], mixed_qkv[token, :, None]], 1)
            q, k, v = (each[0, 0] for each in layer.rearrange_mixed_qkv(functional.silu((recent * taps).sum(1))[None]))
            q, k = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
            state = state * decays[token, :, None, None]
            update = (v - (state @ k[..., None])[..., 0]) * b[token, :, None].sigmoid()
            state = state + update[..., None] * k[:, None]
            out[token] = (state @ q[..., None])[..., 0] * layer.head_k_dim**-0.5
        states[slot] = recent, state
