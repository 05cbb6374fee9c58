"""Modules that hold packed weights. Their state dicts have the names and the layout of MLX's quantised layers."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.moe.embedding.api import default_dtype, embedding
from fusewright.moe.gemm import api, reference
from fusewright.moe.lazy import READ_ONLY, KeptTensor, LazyTensor
from fusewright.moe.weight import PackedWeight, check_mlp_weights, check_weight
from fusewright.runtime import checks

_lazy_modules: ContextVar[frozenset[nn.Module]] = ContextVar("lazy_modules", default=frozenset())


@contextlib.contextmanager
def lazy_state(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, the state dicts of these modules convert a packed weight only once something reads it."""
    token = _lazy_modules.set(frozenset(modules))
    try:
        yield
    finally:
        _lazy_modules.reset(token)


def _lazy_mlx(packed: PackedWeight) -> list[Tensor | None]:
    converted: Any = cache(packed.to_mlx)

    def rows(part: int, some: range) -> Tensor:
        return converted()[part][some.start : some.stop : some.step]

    hollow = PackedWeight(packed.codes.to("meta"), packed.factors.to("meta"), packed.shape).to_mlx()
    return [
        None if like is None else KeptTensor(like.shape, like.dtype, packed.device, partial(rows, part))
        for part, like in enumerate(hollow)
    ]


class _Packed(nn.Module):
    """Saves and loads `weight`, `scales` and `biases`. They follow the module's device, but never its dtype."""

    codes: Tensor
    factors: Tensor
    bias: Tensor | None

    def __init__(self, weight: PackedWeight, bias: Tensor | None, *dimensions: str) -> None:
        nn.Module.__init__(self)  # not that of `nn.Linear` or `nn.Embedding`, which makes a dense weight
        check_weight("weight", weight, *dimensions)
        checks.optional_tensors(bias=bias)
        if bias is not None:
            checks.dtype("bias", bias, checks.FLOAT_DTYPES)
            checks.shape("bias", bias, *weight.shape[:-1])
        self.shape = weight.shape
        self.register_buffer("codes", weight.codes, persistent=False)
        self.register_buffer("factors", weight.factors, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def packed(self) -> PackedWeight:
        buffers: Any = self._buffers  # a module's attribute look-up is slow, and each forward comes here
        return PackedWeight(buffers["codes"], buffers["factors"], self.shape)

    def _quick_bias(self) -> Tensor | None:
        return self._buffers["bias"] if "bias" in self._buffers else self.bias  # it may have been made a parameter

    def extra_repr(self) -> str:
        packed = self.packed
        return f"{list(self.shape)}, bits={packed.bits}, group_size={packed.group_size}, mode={packed.mode!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if any(fn(self.codes.new_empty(0, dtype=kind)).dtype != kind for kind in (torch.int32, torch.uint8)):
            raise TypeError("this cast would also change the integers of packed weights; accepted: module.to(dtype)")
        device, factors = self.codes.device, self.factors
        self.factors = as_bytes = factors.view(torch.uint8)  # `to` leaves integers alone
        try:
            super()._apply(fn, recurse)
        finally:
            self.factors = factors if self.factors is as_bytes else self.factors.view(factors.dtype)
        if self.codes.device != device and device.type != "meta":  # after `to_empty`, loading arranges them
            moved = self.packed.for_device()
            self.codes, self.factors = moved.codes, moved.factors
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        stored = _lazy_mlx(self.packed) if self in _lazy_modules.get() else self.packed.to_mlx()
        tensors = zip(("weight", "scales", "biases"), stored, strict=True)
        destination.update({prefix + name: tensor for name, tensor in tensors if tensor is not None})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load(self, weight: Tensor, scales: Tensor, biases: Tensor | None, assign: bool) -> None:
        """Bits, group size and mode are read from the tensors, so they may differ from the module's."""
        checks.tensors(weight=weight, scales=scales)
        checks.shape("scales", scales, *self.shape[:-1], "groups")
        group_size, rest = divmod(self.shape[-1], max(scales.shape[-1], 1))
        if rest:
            raise ValueError(f"scales has {scales.shape[-1]} groups; accepted: a divisor of {self.shape[-1]}")
        held = self.packed
        if not assign:  # each device has an order of its own
            weight, scales = weight.to(held.device), scales.to(held.device)
            biases = biases.to(held.device) if isinstance(biases, Tensor) else biases
        loaded = PackedWeight.from_mlx(weight, scales, biases, group_size=group_size)
        kinds = {(each.codes.shape, each.group_size, each.factors.dtype) for each in (held, loaded)}
        if len(kinds) > 1 or assign or held.is_placeholder:
            self.codes, self.factors = loaded.codes, loaded.factors
        elif held.factors.shape == loaded.factors.shape:
            held.codes.copy_(loaded.codes)  # a captured graph stays right
            held.factors.copy_(loaded.factors)
        else:  # on a CPU, only one of the two needs a correction; both tensors move, so that old slices stay whole
            for old, new in (held.codes, loaded.codes), (held.factors, loaded.factors):
                old.set_(new.untyped_storage(), new.storage_offset(), new.shape, new.stride())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        keys = [prefix + name for name in ("weight", "scales", "biases")]
        weight, scales, biases = map(state_dict.get, keys)
        is_mxfp4 = getattr(scales, "dtype", self.factors.dtype) == torch.uint8
        missing = [key for key in keys[: 2 if is_mxfp4 else 3] if key not in state_dict]
        missing_keys.extend(missing)
        if not missing:
            try:
                self._load(weight, scales, biases, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{error}")
        elif len(missing) < (2 if is_mxfp4 else 3):
            error_msgs.append(f"{', '.join(missing)} must be loaded together with the rest of the packed weight")
        others = {key: tensor for key, tensor in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_buffers": {"bias": self.bias}, "packed": self.packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state.pop("packed")
        super().__setstate__(state)
        self._buffers.update(codes=packed.codes, factors=packed.factors)


class _Matrix(_Packed):
    """Passes for PyTorch's layer with libraries such as PEFT and TRL, which look for its class and read its weight."""

    _is_hf_initialized = True  # or transformers would draw its weight anew

    def __init__(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype | None) -> None:
        super().__init__(weight, bias, "N", "K")
        checks.option("dtype", dtype, (*checks.FLOAT_DTYPES, None))
        self.dtype = default_dtype(weight) if dtype is None else dtype

    @property
    def weight(self) -> Any:
        """Dequantised to [N, K] in `dtype`. It is read-only, and computed for each operator that reads it."""
        packed, dtype = self.packed, self.dtype

        def rows(some: range) -> Tensor:
            return embedding(some.start + some.step * torch.arange(len(some), device=packed.device), packed, dtype)

        return LazyTensor(self.shape, dtype, packed.device, rows)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TypeError(READ_ONLY)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"dtype": default_dtype(state["packed"]), **state})


class Linear(_Matrix, nn.Linear):  # type: ignore[override]
    """`moe.linear` with a weight [N, K] and a frozen bias [N]. MLX calls it QuantizedLinear.

    `dtype` is that of `weight`, and follows casts. The output's is that of x.
    """

    bias: Any

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(weight, bias, dtype)
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return api.linear(x, self.packed, self._quick_bias())


class Embedding(_Matrix, nn.Embedding):  # type: ignore[override]
    """`moe.embedding` with a weight [N, K]. Its output's dtype follows casts. MLX calls it QuantizedEmbedding."""

    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False

    def __init__(self, weight: PackedWeight, dtype: torch.dtype | None = None) -> None:
        super().__init__(weight, None, dtype)
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.packed, self.dtype)

    def as_linear(self, x: Tensor) -> Tensor:
        """For an output layer that is tied to the embedding."""
        return api.linear(x, self.packed)


class IndexedLinear(_Packed):
    """`moe.indexed_linear` with a weight [E, N, K] and a frozen bias [E, N]. MLX calls it QuantizedSwitchLinear."""

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias, "E", "N", "K")

    def forward(self, x: Tensor, expert_ids: Tensor, expert_map: Tensor | None = None) -> Tensor:
        return api.indexed_linear(x, self.packed, expert_ids, bias=self._quick_bias(), expert_map=expert_map)


class Experts(nn.Module):
    """`moe.experts`, with its matrices in `gate_proj`, `up_proj` and `down_proj`. MLX calls it SwitchGLU."""

    keep_fp16 = False

    def __init__(
        self, gate: PackedWeight, up: PackedWeight, down: PackedWeight, *, activation: str = "silu",
        gate_bias: Tensor | None = None, up_bias: Tensor | None = None, down_bias: Tensor | None = None,
        keep_fp16: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        checks.option("activation", activation, reference.ACTIVATIONS)
        check_mlp_weights(gate, up, down)
        self.activation, self.keep_fp16 = activation, keep_fp16
        up = copy.deepcopy(up) if up is gate else up  # or loading would write both to one place
        self.gate_proj, self.up_proj = IndexedLinear(gate, gate_bias), IndexedLinear(up, up_bias)
        self.down_proj = IndexedLinear(down, down_bias)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        modules: Any = self._modules  # as in `packed`
        gate, up, down = modules["gate_proj"], modules["up_proj"], modules["down_proj"]
        return api.experts(
            x, gate.packed, up.packed, down.packed, expert_ids, weights, activation=self.activation,
            gate_bias=gate._quick_bias(), up_bias=up._quick_bias(), down_bias=down._quick_bias(), expert_map=expert_map,
            keep_fp16=self.keep_fp16,
        )  # fmt: skip
