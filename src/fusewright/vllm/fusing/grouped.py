"""Grouped-query attention: the norms of q and k, RoPE and the write to the cache, in one launch."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_attention_with_output
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name

from fusewright import attention
from fusewright.vllm import grouped, warming
from fusewright.vllm.fusing import operators

ARGUMENTS = {"positions", "hidden_states"}
CHILDREN = {"qkv_proj", "rotary_emb", "attn", "o_proj"}
NORMS = {"q_norm", "k_norm"}
WEIGHT_OFFSETS = {RMSNorm: 0.0, GemmaRMSNorm: 1.0}


def _heads(qkv: Tensor, layer: Any) -> tuple[Tensor, ...]:
    counts = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    return qkv.unflatten(1, (-1, layer.head_size)).split_with_sizes(counts, 1)


def grouped_attention(qkv: Tensor, positions: Tensor, output: Tensor, layer_name: LayerNameType) -> None:
    metadata, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if not cache.numel():  # vLLM is measuring its memory
        output.zero_()
        return

    def append(qkv: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        q, k, v = _heads(qkv, layer)
        return attention.append(q, k, v, *grouped.keys_and_values(cache), slots, positions, **layer.append_options)

    def work() -> warming.Work:
        def step(count: int) -> None:
            append(qkv.new_empty(count, qkv.shape[1]), positions.new_empty(count), positions.new_empty(count))

        return [(step, warming.sizes_up_to(layer.impl.warm.vllm_config.scheduler_config.max_num_batched_tokens))]

    layer.impl.warm(layer, qkv, lambda: [qkv[0], cache[0], layer.append_options], work)
    if metadata is None:  # it is capturing the graphs between attentions
        output.zero_()
        return
    tokens = metadata.num_actual_tokens
    if tokens < len(qkv):
        qkv, positions, output = qkv[:tokens], positions[:tokens], output[:tokens]
    q = append(qkv, slots[:tokens], positions)
    unified_attention_with_output(q, None, None, output, layer_name)


operators.register(grouped_attention, "output")


class Fused(nn.Module):
    attn: Any
    qkv_proj: Any
    o_proj: Any
    argument_names: tuple[str, ...]  # models differ in their order

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        given = {self.argument_names[place]: argument for place, argument in enumerate(arguments)} | named
        if len(given) > len(ARGUMENTS):
            return super().forward(*arguments, **named)
        positions, hidden_states = given["positions"], given["hidden_states"]
        qkv, _ = self.qkv_proj(hidden_states)
        output = qkv.new_empty(qkv.shape[0], self.attn.num_heads, self.attn.head_size)
        torch.ops.fusewright_vllm.grouped_attention(qkv, positions, output, _encode_layer_name(self.attn.layer_name))
        return self.o_proj(output.flatten(1))[0]


@contextlib.contextmanager
def _replacing_children(module: nn.Module, stand_ins: dict[str, Any]) -> Iterator[None]:
    vars(module).update(stand_ins)  # these hide the children of the same names
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(module)[name]


def _only_connects_children(module: Any, has_norms: bool) -> bool:
    """Whether the module's `forward` does what `Fused` does, and nothing else, such as scaling or clipping q.

    It runs once with stand-ins for children, each of which notes its inputs and gives random numbers.
    """
    layer, generator = module.attn, torch.Generator().manual_seed(0)
    inputs: dict[str, list[Tensor]] = {}

    def draw(heads: int) -> Tensor:
        return 1000 * torch.randn(2, heads * layer.head_size, generator=generator, device="cpu", dtype=torch.float32)

    def stand_in(name: str, result: Any) -> Any:
        def call(*arguments: Tensor) -> Any:
            inputs[name] = [each.flatten(1).clone() for each in arguments if each is not positions]
            return result.clone().view(arguments[0].shape) if isinstance(result, Tensor) else result

        return call

    positions = torch.tensor([1, len(module.rotary_emb.cos_sin_cache) - 1], device="cpu")
    x, qkv, mixed, out = draw(1), draw(layer.num_heads + 2 * layer.num_kv_heads), draw(layer.num_heads), draw(1)
    q, k, v = (each.flatten(1) for each in _heads(qkv, layer))
    normed, rotated = ([draw(layer.num_heads), draw(layer.num_kv_heads)] for _ in range(2))
    results = dict(
        qkv_proj=(qkv.clone(), None), rotary_emb=[each.clone() for each in rotated], attn=mixed,
        o_proj=(out.clone(), None),
    )  # fmt: skip
    expected = dict(qkv_proj=[x], rotary_emb=normed if has_norms else [q, k], attn=[*rotated, v], o_proj=[mixed])
    if has_norms:
        results |= dict(q_norm=normed[0], k_norm=normed[1])
        expected |= dict(q_norm=[q], k_norm=[k])
    with _replacing_children(module, {name: stand_in(name, result) for name, result in results.items()}):
        try:
            inputs["result"], expected["result"] = [module.forward(positions=positions, hidden_states=x.clone())], [out]
        except (AttributeError, TypeError, RuntimeError):  # it wants more of its children, or other arguments
            return False
    return inputs.keys() == expected.keys() and all(
        len(inputs[name]) == len(tensors) and all(map(torch.equal, inputs[name], tensors))
        for name, tensors in expected.items()
    )


def _norm_options(q_norm: Any, k_norm: Any, head_size: int) -> dict[str, Any] | None:
    is_served = type(q_norm) is type(k_norm) in WEIGHT_OFFSETS and q_norm.variance_epsilon == k_norm.variance_epsilon
    if not is_served or any(norm.weight.shape != (head_size,) for norm in (q_norm, k_norm)):
        return None
    return dict(
        q_weight=q_norm.weight.data, k_weight=k_norm.weight.data, weight_offset=WEIGHT_OFFSETS[type(q_norm)],
        eps=q_norm.variance_epsilon,
    )  # fmt: skip


def fuse(module: Any) -> bool:
    """If the module is an attention block of the usual form, on our backend. Returns whether it was."""
    children = {name for name, _ in module.named_children()}
    if children not in (CHILDREN, CHILDREN | NORMS) or not isinstance(getattr(module.attn, "impl", None), grouped.Impl):
        return False
    layer, rope, has_norms = module.attn, module.rotary_emb, NORMS <= children
    norms = _norm_options(module.q_norm, module.k_norm, layer.head_size) if has_norms else {}
    is_plain = getattr(type(rope), "forward_native", None) is RotaryEmbedding.forward_native
    if norms is None or not is_plain or layer.kv_sharing_target_layer_name is not None:
        return False
    if not _only_connects_children(module, has_norms):
        return False
    style = "halves" if rope.is_neox_style else "interleaved"
    layer.append_options = dict(cos_sin=rope.cos_sin_cache, style=style, **norms)
    module.argument_names = tuple(inspect.signature(module.forward).parameters)
    module.__class__ = grouped.extended(Fused, module.__class__)
    return True
