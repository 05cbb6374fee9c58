"""transformers' own attention, which serves every call that ours does not."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Our name for an implementation is the prefix and the stock one's. transformers takes any name with "flash" in it
# for FlashAttention, so those cannot be among them.
PREFIX, NAMES = "fusewright_", ("sdpa", "eager", "flex_attention")

_eager: dict[type, Callable[..., Any]] = {}


def function(name: str, layer: type[nn.Module]) -> Callable[..., Any]:
    if name != "eager":
        return ALL_ATTENTION_FUNCTIONS[name]
    if layer not in _eager:  # each model has its own, which its layers name
        forward = inspect.unwrap(layer.forward)
        named = (each for each in forward.__code__.co_names if each.endswith("eager_attention_forward"))
        _eager[layer] = forward.__globals__[next(named, "eager_attention_forward")]
    return _eager[layer]


def mask(name: str, request: dict[str, Any]) -> Any:
    return ALL_MASK_ATTENTION_FUNCTIONS[name](**request)
