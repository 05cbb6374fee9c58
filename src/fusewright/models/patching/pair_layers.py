"""Fuses protein models' triangle attentions, transitions, and the projections of the pair to an attention's bias."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import pairformer
from fusewright.models.patching import devices, edits, pair_layouts
from fusewright.models.patching.kind import Kind, Site
from fusewright.models.patching.pair_layouts import Adopted, Layout
from fusewright.pairformer import rows
from fusewright.pairformer.layer.api import head_shape
from fusewright.pairformer.transition.api import check_weights
from fusewright.runtime import autocast, backends, checks
from fusewright.trimul.update.api import PRECISIONS

MIN_PENALTY = 1e9  # on a hidden key. With less, a row that has no key would not give the mean of its values
MAX_TRANSITION_CHANNELS = 128  # at 256, ours is slower than the stock code
Parts = dict[str, Any]
Fused = Callable[[Adopted, Parts, Tensor, dict[str, Any]], Tensor | None]  # None leaves the call to the stock code


def _attention(adopted: Adopted, parts: Parts, pair: Tensor, given: dict[str, Any]) -> Tensor | None:
    if pair.dim() < 3 or pair.shape[-3] != pair.shape[-2]:
        return None
    if given.get("use_deepspeed_evo_attention") or given.get("triangle_attention") == "deepspeed":
        if autocast.dtype_for(pair.dtype, pair.device) == torch.float32:  # that kernel would run in bf16
            return None
    return pairformer.triangle_attention_layer(
        pair, pairformer.AttentionWeights(**adopted.weights(parts)), given.get("mask"),
        node="starting" if parts[""].starting else "ending", transpose_bias=bool(given.get("transpose_bias")),
        eps=parts[adopted.layout.norm].eps, precision=adopted.precision,
    )  # fmt: skip


def _transition(adopted: Adopted, parts: Parts, pair: Tensor, given: dict[str, Any]) -> Tensor | None:
    layout, mask, dtype = adopted.layout, given.get("mask"), None
    residual = layout.name == pair_layouts.ESMFOLD.name
    if residual and parts["mlp.4"].training and parts["mlp.4"].p:
        return None
    if given.get("ckpt_chunk_size") is not None and torch.is_grad_enabled():  # our backward is not chunked
        return None
    if "mask" in layout.options:  # the product with the mask, or with ones like the pair, decides the dtype
        dtype = torch.promote_types(autocast.dtype_for(pair.dtype, pair.device), (pair if mask is None else mask).dtype)
    elif layout.name == pair_layouts.PROTENIX.name and not parts[""].training:
        dtype = pair.dtype
    return pairformer.pair_transition(
        pair, pairformer.TransitionWeights(**adopted.weights(parts)), mask, residual=residual,
        eps=parts[layout.norm].eps, precision=adopted.precision, out_dtype=dtype,
    )  # fmt: skip


def _bias(adopted: Adopted, parts: Parts, pair: Tensor, given: dict[str, Any]) -> Tensor | None:
    if pair.dim() < 4:
        return None
    norm, weight = parts[adopted.layout.norm], parts[adopted.layout.linears["bias"]].weight
    return pairformer.pair_bias(
        pair, weight, norm.weight, norm.bias, eps=norm.eps, precision=adopted.precision
    ).movedim(-3, 1)


def _serves(pair: object, mask: object) -> bool:
    """The stock layers have a gradient for a mask, and broadcast some that ours refuse."""
    if not isinstance(pair, Tensor) or pair.dim() < 2 or pair.dtype not in checks.FLOAT_DTYPES:
        return False
    if mask is not None and not (isinstance(mask, Tensor) and not mask.requires_grad and rows.mask_fits(mask, pair)):
        return False
    return bool(backends.forced()) or devices.has_kernels(pair.device)


def _forward(module: Any, stock: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
    adopted, fused = module._fusewright_fused
    given = dict(zip(adopted.parameters, arguments, strict=False))
    given.update({name: value for name, value in named.items() if name in adopted.parameters})
    pair = given.get(adopted.parameters[0])
    if len(given) == len(arguments) + len(named) and _serves(pair, given.get("mask")):
        if (parts := adopted.parts(module)) is not None:
            if adopted.untried and not torch.compiler.is_compiling():
                adopted.try_parts(parts)
            if not adopted.untried and (result := fused(adopted, parts, pair, given)) is not None:
                return result
    return stock(*arguments, **named)


def _check_attention(module: Any, weights: dict[str, Any]) -> None:
    channels = weights["q"].shape[1]
    rows.check_width("the number of channels", channels, rows.MAX_CHANNELS)
    heads, _ = head_shape(pairformer.AttentionWeights(**weights), channels)
    if getattr(module.mha, "no_heads", None) != heads or not isinstance(getattr(module, "starting", None), bool):
        raise ValueError("it does not give its heads and its node as OpenFold's layer does")
    if not getattr(module, "inf", 0) >= MIN_PENALTY:
        raise ValueError(f"its `inf` is under {MIN_PENALTY:.0e}, so it differs from ours on rows with no key")


def _check_transition(module: Any, weights: dict[str, Any]) -> None:
    check_weights(pairformer.TransitionWeights(**weights), channels := weights["up"].shape[1])
    if channels > MAX_TRANSITION_CHANNELS:
        raise ValueError(f"the number of channels is {channels}, and ours is faster up to {MAX_TRANSITION_CHANNELS}")


def _check_bias(module: Any, weights: dict[str, Any]) -> None:
    rows.check_width("the number of channels", weights["bias"].shape[1], rows.MAX_CHANNELS)
    checks.integer("the number of heads", weights["bias"].shape[0], 1, rows.MAX_HEADS)
    if module[2].pattern != "b ... h -> b h ...":
        raise ValueError("it does not put the heads after the batch")


def _adopt(
    site: Site, part: str, known: Sequence[Layout], check: Callable[[Any, dict[str, Any]], None]
) -> tuple[nn.Module, Adopted]:
    module = site.module._modules.get(part) if part else site.module
    if module is None:
        raise ValueError(f"its parts are not named as in {known[0].name}")
    if reason := edits.why_not_wrap(module):
        raise ValueError(reason)
    adopted = pair_layouts.adopt(module, known, site.options["triangle_precision"])
    check(module, adopted.weights(dict(module.named_modules())))
    return module, adopted


def _kind(
    name: str, matches: Callable[[nn.Module], bool], adopt: Callable[[Site], tuple[nn.Module, Adopted]], fused: Fused
) -> Kind:
    def unsupported(site: Site) -> str | None:
        try:
            adopt(site)
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    def apply(site: Site) -> None:
        module, adopted = adopt(site)
        edits.assign(module, "_fusewright_fused", (adopted, fused))
        edits.wrap(module, "forward", _forward)

    return Kind(name, matches, unsupported, apply, options={"triangle_precision": PRECISIONS}, whole=True)


def _is_attention(module: nn.Module) -> bool:
    return "TriangleAttention" in type(module).__name__


def _is_transition(module: nn.Module) -> bool:
    is_named = type(module).__name__.endswith(("Transition", "ResidueMLP"))
    return is_named and pair_layouts.layout_of(module, pair_layouts.TRANSITIONS) is not None


def _projects_a_bias(module: nn.Module) -> bool:
    """Some of Boltz's are handed their bias."""
    if "AttentionPairBias" not in type(module).__name__:
        return False
    return any(path in ("proj_z.0", "layer_norm_z", "layernorm_z") for path, _ in module.named_modules())


KINDS = (
    _kind(
        "triangle attention",
        _is_attention,
        partial(_adopt, part="", known=pair_layouts.ATTENTIONS, check=_check_attention),
        _attention,
    ),
    _kind(
        "transition",
        _is_transition,
        partial(_adopt, part="", known=pair_layouts.TRANSITIONS, check=_check_transition),
        _transition,
    ),
    _kind(
        "pair bias",
        _projects_a_bias,
        partial(_adopt, part="proj_z", known=[pair_layouts.BOLTZ_BIAS], check=_check_bias),
        _bias,
    ),
)
