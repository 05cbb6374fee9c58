"""The calls of flash-linear-attention, FlashQLA and FlashInfer, with our inputs and our names for the results."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.harness.families.gdn.problems import Tensors

FLA, FLASH_QLA, FLASHINFER = ("flash-linear-attention", "fla"), ("FlashQLA", "flash_qla"), ("FlashInfer", "flashinfer")


def _fla_rules() -> Any:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it hands its calls to FlashQLA
    from fla.ops import gated_delta_rule

    return gated_delta_rule


def fla_chunk(cu_seqlens: Tensor | None) -> Callable[..., Tensors]:
    """On Hopper, its backward needs TileLang or Triton 3.7.1."""
    rule = partial(_fla_rules().chunk_gated_delta_rule, output_final_state=True, cu_seqlens=cu_seqlens)
    inside = dict(use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, use_gate_in_kernel=True)

    def run(a_log: Tensor | None = None, **tensors: Tensor) -> Tensors:
        out, state = rule(**tensors) if a_log is None else rule(**tensors, A_log=a_log, **inside)
        return {"out": out, "state": state.mT}

    return run


def flash_qla_chunk(cu_seqlens: Tensor | None) -> Callable[..., Tensors]:
    from flash_qla import chunk_gated_delta_rule

    def run(**tensors: Tensor) -> Tensors:
        out, state = chunk_gated_delta_rule(**tensors, output_final_state=True, cu_seqlens=cu_seqlens)
        return {"out": out, "state": state.mT}

    return run


def flashinfer_chunk(problem: Tensors) -> Callable[..., Tensors]:
    """It takes exp(g), which is made here and not timed."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    (batch, tokens, _), decay = problem["g"].shape, problem["g"].exp().flatten(0, 1)
    cu_seqlens = torch.arange(batch + 1, device=decay.device) * tokens

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensors:
        packed = [each.flatten(0, 1) for each in (q, k, v, beta)]
        out, state = chunk_gated_delta_rule(
            *packed[:3], decay, packed[3], output_final_state=True, cu_seqlens=cu_seqlens
        )
        return {"out": out.view(v.shape), "state": state}

    return run


def fla_recurrent(problem: dict[str, Any]) -> Callable[[], Tensor]:
    """It has no pool, and writes a new state. Gathering its states, and copying the new ones back, is not timed."""
    rule, states = _fla_rules().fused_recurrent_gated_delta_rule, problem["states"][problem["slots"]]
    tensors = {name: problem[name] for name in ("q", "k", "v", "g", "beta")}
    options = dict(output_final_state=True, use_qk_l2norm_in_kernel=True, state_v_first=True)
    return lambda: rule(**tensors, initial_state=states, **options)[0]


def fla_step(problem: dict[str, Any]) -> Callable[[], Tensor]:
    """Its convolution, rule and norm in turn. The projections are made contiguous beforehand."""
    rule, slots = _fla_rules().fused_recurrent_gated_delta_rule, problem["slots"]
    from fla.modules.causal_conv1d import causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    parts = [problem[name] for name in "qkv"]
    qkv, widths = torch.cat([each.flatten(1) for each in parts], 1), [each[0].numel() for each in parts]
    windows = torch.nn.functional.pad(problem["conv_states"][slots], (1, 0)).contiguous()
    states, (z, a, b) = problem["states"][slots], (problem[name].contiguous() for name in "zab")

    def run() -> Tensor:
        mixed, _ = causal_conv1d_update(qkv, windows, weight=problem["conv_weight"], activation="silu")
        q, k, v = (each.view(like.shape) for each, like in zip(mixed.split(widths, 1), parts, strict=True))
        out, _ = rule(
            q, k, v, g=a, beta=b, initial_state=states, output_final_state=True, state_v_first=True,
            A_log=problem["a_log"], dt_bias=problem["dt_bias"],
            use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        )  # fmt: skip
        return rms_norm_gated(out, z, problem["norm_weight"], None)

    return run


def fla_conv(cu_seqlens: Tensor | None) -> Callable[..., Tensors]:
    from fla.modules.causal_conv1d import causal_conv1d

    return lambda x, weight: {"out": causal_conv1d(x, weight, activation="silu", cu_seqlens=cu_seqlens)[0]}


def fla_norm() -> Callable[..., Tensors]:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return lambda x, z, weight: {"out": rms_norm_gated(x, z, weight, None)}
