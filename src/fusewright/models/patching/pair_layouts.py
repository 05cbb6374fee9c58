"""How protein models name the parts of their attentions and transitions, and whether a module is such a layer."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fusewright.trimul import layouts

# Options that choose how a result is computed, and not what it is. With `inplace_safe`, these layers overwrite only
# their own norm's result.
IGNORED_OPTIONS = (
    "chunk_size",
    "inplace_safe",
    "triangle_attention",
    "use_cueq_triangle_kernels",
    "use_cuequivariance_attention",
    "use_deepspeed_evo_attention",
    "use_kernels",
    "use_lma",
    "use_memory_efficient_kernel",
    "use_triton_triangle_kernels",
)


@dataclass(frozen=True)
class Layout:
    name: str
    linears: Mapping[str, str]  # the part's path, by the name of its weight in our operator
    norm: str
    others: Mapping[str, str] = field(default_factory=dict)  # the classes of parts without parameters, by their paths
    options: tuple[str, ...] = ()  # of `forward`, that the patch heeds
    unbiased: tuple[str, ...] = ()  # the linear layers whose bias our operator does not take

    @property
    def paths(self) -> set[str]:
        return {*self.linears.values(), self.norm, *self.others}


def _attention(name: str, bias: str) -> Layout:
    linears = {own: f"mha.linear_{own[0]}" for own in ("q", "k", "v", "gate", "out")} | {"bias": bias}
    return Layout(
        name, linears, "layer_norm", {"mha.sigmoid": "Sigmoid"}, ("mask", "transpose_bias"), ("q", "k", "v", "bias")
    )


ATTENTIONS = _attention("OpenFold, Boltz, Protenix and ESMFold", "linear"), _attention("OpenFold3", "linear_z")
_MASKED = "mask", "ckpt_chunk_size"
PROTENIX = Layout("Protenix", dict(gate="linear_no_bias_a", up="linear_no_bias_b", out="linear_no_bias"), "layernorm1")
ESMFOLD = Layout("ESMFold", dict(up="mlp.1", out="mlp.3"), "mlp.0", {"mlp.2": "ReLU", "mlp.4": "Dropout"})
TRANSITIONS = (
    Layout("Boltz", dict(gate="fc1", up="fc2", out="fc3"), "norm", {"silu": "SiLU"}),
    Layout("OpenFold", dict(up="linear_1", out="linear_2"), "layer_norm", {"relu": "ReLU"}, _MASKED),
    Layout(
        "OpenFold3",
        dict(gate="swiglu.linear_a", up="swiglu.linear_b", out="linear_out"),
        "layer_norm",
        {"swiglu.swish": "SiLU"},
        _MASKED,
    ),
    PROTENIX,
    ESMFOLD,
)
BOLTZ_BIAS = Layout("Boltz", dict(bias="1"), "0", {"2": "Rearrange"}, unbiased=("bias",))


def layout_of(module: nn.Module, known: Sequence[Layout]) -> Layout | None:
    paths = {path for path, _ in module.named_modules()}
    return next((layout for layout in known if layout.paths <= paths), None)


@dataclass
class Adopted:
    """What was found in a layer. It refers to no module, so a copy or a replica of the layer reads its own parts."""

    layout: Layout
    parameters: tuple[str, ...]  # of `forward`
    classes: list[
        tuple[str, str, str, type[nn.Module]]
    ]  # for each part, parents first: its path, its parent's, its name there
    untried: list[str]  # parts that could not run where the layer was
    precision: str
    is_refused: bool = False

    def parts(self, module: nn.Module) -> dict[str, Any] | None:
        """By their paths, or None if one has been replaced or hooked, which a fused layer would miss."""
        found: dict[str, Any] = {"": module}
        for path, parent, name, kind in self.classes:
            part = found[path] = found[parent]._modules.get(name)
            if type(part) is not kind or not layouts.is_plain(part):
                return None
        return found

    def try_parts(self, parts: Mapping[str, Any]) -> None:
        try:
            while self.untried and not self.is_refused:
                layouts.check_own_forward(self.untried[-1], parts[self.untried[-1]])
                self.untried.pop()
        except layouts.CannotRun:
            pass
        except ValueError:
            self.is_refused = True

    def weights(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        norm = parts[self.layout.norm]
        found: dict[str, Tensor | None] = {"norm_weight": norm.weight, "norm_bias": norm.bias}
        for name, path in self.layout.linears.items():
            found[name] = parts[path].weight
            if name not in self.layout.unbiased:
                found[f"{name}_bias"] = parts[path].bias
        return found


def _check_part(path: str, part: Any, layout: Layout) -> None:
    kind, holds = type(part).__name__, {*part._parameters, *part._buffers}
    if not layouts.is_plain(part):
        raise ValueError(f"{path} has hooks or a replaced forward, which a fused layer would skip")
    if path == layout.norm:
        if not layouts.is_norm(part):
            raise ValueError(f"{path} is a {kind}, not a LayerNorm")
    elif path in layout.linears.values():
        if not isinstance(part, nn.Linear):
            raise ValueError(f"{path} is a {kind}, not a Linear")
        if getattr(part, "precision", None) is not None:
            raise ValueError(f"{path} has a precision of its own")
        if part.bias is not None and path in [layout.linears[name] for name in layout.unbiased]:
            raise ValueError(f"{path} has a bias, which a fused layer would ignore")
    elif path in layout.others:
        if kind != layout.others[path]:
            raise ValueError(f"{path} is a {kind}, not a {layout.others[path]}")
    elif holds or not any(each.startswith(f"{path}.") for each in layout.paths):
        raise ValueError(f"it also holds {path}, a {kind}, which a fused layer would ignore")
    if others := sorted(holds - {"weight", "bias"}):
        raise ValueError(f"{path} also holds {', '.join(others)}, which a fused layer would ignore")


def adopt(module: nn.Module, known: Sequence[Layout], precision: str) -> Adopted:
    """Raises ValueError with the reason, if the module cannot be adopted."""
    if (layout := layout_of(module, known)) is None:
        raise ValueError(f"its parts are not named as in {'; '.join(each.name for each in known)}")
    if own := sorted({*module._parameters, *module._buffers}):
        raise ValueError(f"it also holds {', '.join(own)}, which a fused layer would ignore")
    parts: dict[str, Any] = {path: part for path, part in module.named_modules() if path}
    for path, part in parts.items():
        _check_part(path, part, layout)
    parameters = tuple(inspect.signature(type(module).forward).parameters)[1:]
    if not parameters or not {*parameters[1:]} <= {*IGNORED_OPTIONS, *layout.options}:
        raise ValueError(f"its forward takes ({', '.join(parameters)}), not a pair and known options")
    untried = []
    for path in layout.norm, *layout.linears.values():
        try:
            layouts.check_own_forward(path, parts[path])
        except layouts.CannotRun:
            if parts[path].weight.is_cuda:
                raise
            untried.append(path)
    classes = [(path, path.rpartition(".")[0], path.rpartition(".")[2], type(part)) for path, part in parts.items()]
    return Adopted(layout, parameters, classes, untried, precision)
