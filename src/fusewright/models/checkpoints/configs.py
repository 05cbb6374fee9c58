"""`config.json`: as transformers' config, and back in a form that both transformers and mlx-lm read."""

import contextlib
import copy
import dataclasses
import inspect
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fusewright.models import architectures
from fusewright.models.checkpoints import integer_forms, mlx_limits, validation
from fusewright.models.checkpoints.shards import one_line, read_json
from fusewright.models.checkpoints.sources import Packing

FP8_BLOCK = (128, 128)
METHODS = ("fp8", "mxfp4", *integer_forms.METHODS)
SCHEME_KEYS = ("quantization", "quantization_config", "compression_config")  # MLX's, transformers', and an older one
REAL = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")  # no field gives their type
WHOLE = re.compile(r"_token_id$|_tokens$|_length$|^num_|^top_k$")  # among the generation settings
NOT_KEPT = (
    *SCHEME_KEYS, "auto_map", "model_file", "_name_or_path", "transformers_weights",
    "attn_implementation", "_attn_implementation", "experts_implementation", "_experts_implementation",
    "rope_traditional",  # reading reorders the rows of q and k instead
)  # fmt: skip
ALSO_OUTER = "architectures", "eos_token_id", "tie_word_embeddings", "model_file", "transformers_weights"
# transformers takes its weights' file from this key, and raises with the value if that is no such file.
NOT_FOR_TRANSFORMERS = {
    "transformers_weights": "none, since this is MLX's layout: use fusewright.models.load or mlx-lm"
}


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """For work that depends on this file's values alone. On a bad one, transformers raises errors of every class."""
    try:
        yield
    except Exception as error:
        reason = f"{one_line(error)} is missing or unknown" if isinstance(error, KeyError) else one_line(error)
        raise ValueError(f"{file}: {reason}") from error


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each if key in REAL else _whole(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _typed(settings: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """A copy with the types that transformers demands. JSON has one kind of number, so 1 and 1.0 are the same."""
    typed = dict(settings)
    for field in dataclasses.fields(kind):
        if type(typed.get(field.name)) is int and "float" in re.findall(r"\w+", str(field.type)):
            typed[field.name] = float(typed[field.name])
    if typed.get("head_dim") is None:  # null would replace the one that a config derives
        typed.pop("head_dim", None)
    if isinstance(rope := typed.get("rope_scaling"), dict) and "type" in rope:  # some classes ignore this older key
        typed["rope_scaling"] = dict(rope_type=rope["type"]) | rope
    return typed


def text_settings(settings: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """Those of the model that runs: a multimodal checkpoint's language model, or the type that transformers knows."""
    with blaming(file):
        current, model_type = _whole(dict(settings)), None
        while model_type is None or current["model_type"] != model_type:
            architecture = architectures.get(model_type := current.get("model_type"))
            validation.check_sizes(current)
            current = architecture.read(current)
        return current


def parse(settings: Mapping[str, Any], file: Path) -> Any:
    """transformers' own class for the text model, whatever code the checkpoint brings."""
    from transformers import CONFIG_MAPPING

    settings = text_settings(settings, file)
    with blaming(file):
        architecture, kind = architectures.get(settings["model_type"]), CONFIG_MAPPING[settings["model_type"]]
        typed = _typed(settings, kind)
        validation.check_settings(typed, architecture, inspect.get_annotations(kind))
        typed["return_dict"] = True  # with false, transformers' model cannot read the output of its own trunk
        config = kind.from_dict(copy.deepcopy({key: value for key, value in typed.items() if key not in NOT_KEPT}))
        validation.check_config(config, architecture)
        return config


def generation(file: Path) -> Any:
    """transformers' `GenerationConfig`, or None if there is no such file."""
    from transformers import GenerationConfig

    if not file.exists():
        return None
    settings = read_json(file)
    with blaming(file):
        settings |= {name: _whole(value) for name, value in settings.items() if WHOLE.search(name)}
        validation.check_tokens(settings)
        return GenerationConfig.from_dict(settings)


def _stated_scheme(settings: Mapping[str, Any], file: Path) -> dict[str, Any]:
    key = next((key for key in SCHEME_KEYS if settings.get(key)), SCHEME_KEYS[0])
    if not isinstance(stated := settings.get(key) or {}, dict):
        raise ValueError(f"{file}: {key} is {stated!r}; accepted: an object")
    if key != "quantization" and (method := stated.get("quant_method", "fp8")) not in METHODS:
        raise ValueError(f"{file}: quant_method is {method!r}; accepted: {', '.join(METHODS)}, or MLX's formats")
    return stated


def integer_form(settings: Mapping[str, Any], file: Path) -> integer_forms.Form | None:
    """That of an AWQ, GPTQ or compressed-tensors checkpoint. Raises if our format cannot hold it exactly."""
    stated = _stated_scheme(settings, file)
    with blaming(file):
        return integer_forms.parse(stated)


def scheme(settings: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """How the config says that the weights are quantised, in MLX's terms or transformers'. Raises for other ways."""
    form = integer_form(settings, file)
    return _stated_scheme(settings, file) if form is None else dict(bits=form.bits[0])


def fp8_block(settings: Mapping[str, Any], file: Path) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    match block := _whole(scheme(settings, file).get("weight_block_size")) or FP8_BLOCK:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ValueError(f"{file}: weight_block_size is {block!r}; accepted: two whole numbers above 0")


def _rope_settings(config: Any) -> dict[str, Any]:
    """mlx-lm knows only the keys of transformers 4, and would take its defaults without a word."""
    scaling = dict(config.rope_parameters)
    if "rope_type" not in scaling:  # there is a set for each kind of layer
        return dict(rope_parameters=scaling)
    settings = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    is_scaled = scaling["rope_type"] != "default"
    return settings | {"rope_scaling": scaling | {"type": scaling["rope_type"]} if is_scaled else None}


def _quantization(packings: Mapping[str, Packing], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The packing of most weights, and an entry for each module that has another."""
    totals: Counter[Packing] = Counter()
    for name, packing in packings.items():
        totals[packing] += sizes[name]
    usual = totals.most_common(1)[0][0]
    return usual._asdict() | {name: packing._asdict() for name, packing in packings.items() if packing != usual}


def _as_multimodal(settings: dict[str, Any]) -> dict[str, Any]:
    """The config of a multimodal model that has only this language model."""
    outer = {name: settings[name] for name in ALSO_OUTER if name in settings}
    return outer | dict(model_type=settings["model_type"].removesuffix("_text"), text_config=settings)


def stored_settings(
    config: Any, packings: Mapping[str, Packing], sizes: Mapping[str, int], is_rearranged: bool
) -> dict[str, Any]:
    """`config.json` for a save.

    Args:
        packings, sizes: by MLX's names. The first has only the packed modules, and the second counts weights.
        is_rearranged: whether MLX stores any weight in another shape than transformers does.
    """
    architecture, every = architectures.get(config.model_type), json.loads(config.to_json_string(use_diff=False))
    settings = {key: value for key, value in every.items() if key not in (*NOT_KEPT, "rope_parameters")}
    settings |= _rope_settings(config) | {"torch_dtype": settings.get("dtype")} | architecture.write(config)
    settings["tie_word_embeddings"] = config.tie_word_embeddings and architecture.can_tie
    settings |= mlx_limits.guard(config, settings, architecture)
    if is_rearranged or settings["model_type"] != config.model_type:  # it would run them wrongly, with no error
        settings |= NOT_FOR_TRANSFORMERS
    if architecture.mlx_prefix:
        settings = _as_multimodal(settings)
    if packings:
        settings["quantization"] = settings["quantization_config"] = _quantization(packings, sizes)
    return settings
