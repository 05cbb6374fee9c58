"""Operators that `torch.compile` treats as it treats vLLM's attention: it cannot see in, and cuts its graph there."""

from collections.abc import Callable
from typing import Any

from torch.library import Library
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.utils.torch_utils import direct_register_custom_op

NAMESPACE = "fusewright_vllm"
_library = Library(NAMESPACE, "FRAGMENT")
_names: list[str] = []


def register(function: Callable[..., None], *mutated: str) -> None:
    outside_graphs = eager_break_during_capture(function)  # for models whose graphs vLLM cuts without compiling
    direct_register_custom_op(function.__name__, outside_graphs, list(mutated), lambda *arguments: None, _library)
    _names.append(f"{NAMESPACE}::{function.__name__}")


def cut_graphs(compilation_config: Any) -> None:
    if compilation_config.splitting_ops:
        compilation_config.splitting_ops += [name for name in _names if name not in compilation_config.splitting_ops]
