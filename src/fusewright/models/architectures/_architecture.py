"""What a file in this folder can say about its model. docs/checkpoints.md has the steps for adding one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from fusewright.models import layers

Settings = dict[str, Any]  # as in config.json
Renames = tuple[tuple[str, str], ...]
SPLIT_NAMES = ((".kv_b_proj.embed_q.", ".embed_q."), (".kv_b_proj.unembed_out.", ".unembed_out."))
CONVOLUTION = ".conv1d.weight"  # [channels, 1, taps] in transformers, and [channels, taps, 1] in MLX


@dataclass(frozen=True)
class OneByOne:
    """Experts stored as `experts.<number>.<name>.weight`."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Fused:
    """Experts stored as two tensors: [E, 2 × inner, hidden] for gate and up, and [E, hidden, inner] for down.

    Their biases add `_bias` to these names. In MXFP4 they add `_blocks` and `_scales`, and are never transposed.

    Attributes:
        transposed: the last two axes are swapped.
        interleaved: the rows of gate and up alternate. Otherwise gate's come first.
    """

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False
    interleaved: bool = False


@dataclass(frozen=True)
class Experts:
    """How `load` replaces a model's MoE blocks.

    Attributes:
        routing: the options of `moe.route` but `top_k`, from a config. With None the model keeps its own router,
            and only its module `experts` is replaced.
        router: the router's name in transformers' block; without `routing`, that of its linear layer.
        dense_router: MLX cannot pack the router, and transformers computes its logits in fp32.
        activation: one of `moe.experts`. By default, the one that the config's `activation_setting` names.
        returns_routing: the block returns the routing weights too.
        mlx_renames: as `Architecture.renames`, for what only MLX calls otherwise.
    """

    routing: Callable[[Any], dict[str, Any]] | None = lambda config: {}
    router: str = "gate"
    dense_router: bool = False
    activation: str | None = None
    activation_setting: str = "hidden_act"
    returns_routing: bool = False
    mlx_renames: Renames = ()


def _renamed(name: str, renames: Renames) -> str:
    for ours, theirs in renames:
        name = name.replace(ours, theirs)
    return name


@dataclass(frozen=True)
class Architecture:
    """
    Attributes:
        title: the models that have this type, for the README.
        tiny: `config.json` of a small model for the tests, with every optional setting away from its default.
        assemble: the fused step's layers, from transformers' model on stock or packed weights. It may raise
            `layers.Unsupported`. With None, `generate` runs the model's own forward.
        slides: the layers that the model's masks give `sliding_window`.
        layer_types: what else `layer_types` may hold, beside full and sliding attention.
        fixed: settings of which only these values are honoured. Others are refused by `load`, and get no fused step.

        read: from a checkpoint's settings to those for transformers. It may change `model_type`.
        runs_as: the types that `read` may give, if transformers has no causal language model for this one.
        towers: the modules of a multimodal checkpoint that are skipped.
        spare: whether a stored tensor, by its name and the config, is one that the model never reads.
        renames: pairs of a part of a name in the model, and what the publisher and MLX have in its place.
        layouts: the ways in which others than MLX store the experts, the publisher's first.
        experts: None for a dense model.
        overflows_fp16: its activations do not fit fp16, so a checkpoint in fp16 runs in bf16 unless told otherwise.

        write: the settings that mlx-lm needs beside transformers', from a config.
        mlx_assumes: settings that mlx-lm takes to have these values.
        mlx_ropes: the kinds of scaled RoPE that mlx-lm computes for this model.
        mlx_ignores: any other settings of a config that mlx-lm would not honour. A save guards against all three.
        offset_norms: ends of the names of the weights that MLX stores with 1 added.
        splits_latent: MLX stores `kv_b_proj` as `embed_q` and `unembed_out`.
        reads_traditional: mlx-lm rotates neighbouring columns if the config has `rope_traditional`.
        can_tie: mlx-lm can take the head from the embedding.
        mlx_prefix: what mlx-lm has before every name, since it knows the model only as part of a multimodal one.
    """

    title: str
    tiny: Settings
    assemble: Callable[[Any], layers.Decoder] | None = None
    slides: Literal["none", "all", "by layer_types"] = "none"
    layer_types: tuple[str, ...] = ()
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    read: Callable[[Settings], Settings] = lambda settings: settings
    runs_as: tuple[str, ...] = ()
    towers: tuple[str, ...] = ()
    spare: Callable[[str, Any], bool] = lambda name, config: False
    renames: Renames = ()
    layouts: tuple[OneByOne | Fused, ...] = (OneByOne(), Fused())
    experts: Experts | None = None
    overflows_fp16: bool = False

    write: Callable[[Any], Settings] = lambda config: {}
    mlx_assumes: Settings = field(default_factory=dict)
    mlx_ropes: tuple[str, ...] = ("linear", "dynamic", "yarn", "llama3", "longrope")
    mlx_ignores: Callable[[Any], Settings] = lambda config: {}
    offset_norms: tuple[str, ...] = ()
    splits_latent: bool = False
    reads_traditional: bool = False
    can_tie: bool = True
    mlx_prefix: str = ""

    def decoder(self, model: Any) -> layers.Decoder | None:
        """The fused step's layers, or None if there are none. Raises `layers.Unsupported` for a setting they lack."""
        if self.assemble is None:
            return None
        for name, accepted in self.fixed.items():
            if (value := getattr(model.config, name, accepted[0])) not in accepted:
                raise layers.Unsupported(f"its config has {name}={value!r}")
        self._check_windows(model.config)
        return self.assemble(model)

    def attention_types(self) -> tuple[str, ...]:
        """What `layer_types` may hold."""
        sliding = ("sliding_attention",) if self.slides == "by layer_types" else ()
        return "full_attention", *sliding, *self.layer_types

    def _check_windows(self, config: Any) -> None:
        """transformers' cache reads these settings for any model, so it may drop keys that the masks would keep."""
        kinds, size = getattr(config, "layer_types", None) or (), getattr(config, "sliding_window", None)
        if others := set(kinds) - set(self.attention_types()):
            raise layers.Unsupported(f"its layer_types has {min(others)}")
        if not kinds and getattr(config, "attention_chunk_size", None):
            raise layers.Unsupported("its config has an attention_chunk_size")
        if size and size < config.max_position_embeddings and self.slides == ("all" if kinds else "none"):
            raise layers.Unsupported(f"its masks and its cache disagree on its sliding window of {size} tokens")

    def published_name(self, name: str) -> str:
        return _renamed(name, self.renames)

    def stored_name(self, name: str) -> str:
        """MLX's name."""
        return _renamed(name, self.renames + SPLIT_NAMES + (self.experts.mlx_renames if self.experts else ()))

    def to_mlx(self, name: str, dense: Tensor) -> Tensor:
        if name.endswith(self.offset_norms):
            return dense + 1
        return dense.mT if name.endswith(CONVOLUTION) else dense

    def from_mlx(self, name: str, dense: Tensor) -> Tensor:
        if name.endswith(self.offset_norms):
            return dense - 1
        return dense.mT.contiguous() if name.endswith(CONVOLUTION) else dense

    def latent_tables(self, name: str, config: Any) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the two tables that MLX makes of this weight, if it does."""
        if not (self.splits_latent and name.endswith(".kv_b_proj.weight")):
            return {}
        path, heads, latent = name.removesuffix(".weight"), config.num_attention_heads, config.kv_lora_rank
        return {
            f"{path}.embed_q.weight": (heads, latent, config.qk_nope_head_dim),
            f"{path}.unembed_out.weight": (heads, config.v_head_dim, latent),
        }
