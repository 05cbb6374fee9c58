"""What the config of an AWQ, GPTQ or compressed-tensors checkpoint says, and whether our affine format can hold it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.formats import affine
from fusewright.runtime import checks

METHODS = ("awq", "gptq", "compressed-tensors")
PER_CHANNEL = -1
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Form:
    """
    Attributes:
        layout: "awq", "gptq", "gptq_v2" or "compressed-tensors".
        bits, group_sizes: those that its matrices may have, the usual one first.
        symmetric: whether the zero points are all the middle code. None if that differs between matrices.
    """

    layout: str
    bits: tuple[int, ...]
    group_sizes: tuple[int, ...]
    symmetric: bool | None


def _object(name: str, value: Any) -> Settings:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {value!r}; accepted: an object")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _bits(name: str, value: Any, accepted: tuple[int, ...]) -> int:
    checks.option(name, value, accepted)
    return int(value)


def _group_size(value: Any) -> int:
    smallest = min(affine.GROUP_SIZES)
    if type(value) is not int or not (value == PER_CHANNEL or (value > 0 and value % smallest == 0)):
        raise ValueError(f"group_size is {value!r}; accepted: a multiple of {smallest}, or -1 for a whole row")
    return value


def _reordered(setting: str) -> ValueError:
    return ValueError(
        f"{setting}: this act-order checkpoint scatters each group over the columns, and fusewright's groups are runs"
        " of columns; accepted: one without act-order or with static groups, or the original checkpoint"
    )


def _joined(forms: list[Form]) -> Form:
    symmetric = {form.symmetric for form in forms}
    return Form(
        forms[0].layout,
        tuple(dict.fromkeys(bits for form in forms for bits in form.bits)),
        tuple(dict.fromkeys(size for form in forms for size in form.group_sizes)),
        symmetric.pop() if len(symmetric) == 1 else None,
    )


def _awq(stated: Settings) -> Form:
    for name in ("version", "format", "checkpoint_format"):
        checks.option(f"AWQ's {name}", _lower(stated.get(name) or "gemm"), ("gemm",))
    if stated.get("backend") == "llm-awq":
        raise ValueError("AWQ's backend is 'llm-awq'; accepted: AutoAWQ's layout")
    return Form(
        "awq", (_bits("bits", stated.get("bits", 4), (4,)),), (_group_size(stated.get("group_size", 128)),), None
    )


def _gptq(stated: Settings) -> Form:
    key = "checkpoint_format" if stated.get("checkpoint_format") else "format"
    layout = "marlin" if stated.get("is_marlin_format") else _lower(stated.get(key) or "gptq")
    checks.option(f"GPTQ's {key}", layout, ("gptq", "gptq_v2"))
    bits, group_size = _bits("bits", stated.get("bits"), (2, 3, 4, 8)), _group_size(stated.get("group_size", 128))
    is_static = stated.get("static_groups") or _object("meta", stated.get("meta") or {}).get("static_groups")
    if stated.get("desc_act") and not is_static and group_size != PER_CHANNEL:
        raise _reordered("desc_act is true")
    return Form(layout, (bits,), (group_size,), stated.get("sym"))


def _with_overrides(stated: Settings) -> Form:
    """GPTQModel writes both methods. Its `dynamic` has other settings for the modules that match each pattern."""
    overrides = _object("dynamic", stated.get("dynamic") or {})
    changes = [_object(name, each) for name, each in overrides.items() if not name.startswith("-:")]
    forms = []
    for settings in ({**stated, **change} for change in [{}, *changes]):
        checks.option("pack_dtype", settings.get("pack_dtype") or "int32", ("int32",))
        for name in ("rotation", "adapter"):  # both add to the forward
            checks.option(name, settings.get(name) or None, (None,))
        forms.append(_awq(settings) if stated["quant_method"] == "awq" else _gptq(settings))
        checks.option("the format of an entry of dynamic", forms[-1].layout, (forms[0].layout,))
    return _joined(forms)


def _config_group(weights: Settings, stored_as: Any) -> Form:
    checks.option("the weights' type", _lower(weights.get("type", "int")), ("int",))
    checks.option("format", stored_as, ("pack-quantized", "int-quantized", "naive-quantized"))
    checks.option("the weights' strategy", _lower(weights.get("strategy")), ("group", "channel", "tensor", None))
    group_size = _group_size(weights.get("group_size") or PER_CHANNEL)
    if (order := _lower(weights.get("actorder"))) not in (None, False, "weight", "static"):
        raise _reordered(f"actorder is {order!r}")
    bits = _bits("num_bits", weights.get("num_bits", 8), affine.BITS)
    return Form("compressed-tensors", (bits,), (group_size,), weights.get("symmetric", True))


def _compressed_tensors(stated: Settings) -> Form:
    sparsity = _object("sparsity_config", stated.get("sparsity_config") or {})
    checks.option("the format of sparsity_config", sparsity.get("format", "dense"), ("dense",))
    for name in ("transform_config", "moe_sparsity_config"):
        if stated.get(name):
            raise ValueError(f"{name} is set, which changes the model's forward; accepted: a checkpoint without it")
    groups = [_object(name, each) for name, each in _object("config_groups", stated.get("config_groups")).items()]
    forms = [
        _config_group(_object("weights", group["weights"]), group.get("format") or stated.get("format"))
        for group in groups
        if group.get("weights")
    ]
    if not forms:
        raise ValueError("config_groups quantises no weights; accepted: integer weights")
    return _joined(forms)


def parse(stated: Settings) -> Form | None:
    """Takes `quantization_config`. None for another method, and raises for a form of these that does not fit."""
    if (method := stated.get("quant_method")) not in METHODS:
        return None
    return _compressed_tensors(stated) if method == "compressed-tensors" else _with_overrides(stated)
