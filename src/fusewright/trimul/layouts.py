"""How other projects' layers name their parts, and whether a module is such a layer."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fusewright.trimul import weights
from fusewright.trimul.weights import MATRICES, Weights

# Options of those layers' `forward` that choose how a result is computed, and not what it is.
IGNORED_OPTIONS = (
    "triangle_multiplicative",
    "use_cueq_triangle_kernels",
    "use_cuequivariance_multiplicative_update",
    "use_kernels",
    "use_triton_triangle_kernels",
)
# With the first two, a layer adds its update to the pair in place. With the first alone, one that has a projection each
# for a and b overwrites the pair with its update, unless the chunk size is None.
IN_PLACE_OPTIONS = "inplace_safe", "_add_with_inplace", "_inplace_chunk_size"
_HOOKED = "has hooks or a replaced forward, which a fused layer would skip"
_PLACES = {field: place for place, field in enumerate(Weights._fields)}


@dataclass(frozen=True)
class Layout:
    name: str
    norms: tuple[str, str]
    projections: dict[str, tuple[str, ...]]  # for each linear layer, the fields of `Weights` that are stacked in it
    direction: Callable[[nn.Module], object]

    def places(self) -> list[tuple[str, int, int, int]]:
        """For each part: its name, where in `Weights` its first weight and bias go, and how many are stacked in it."""
        firsts = [(name, fields[0], f"{fields[0]}_bias", len(fields)) for name, fields in self.projections.items()]
        firsts += (self.norms[0], "norm_weight", "norm_bias", 1), (self.norms[1], "out_norm_weight", "out_norm_bias", 1)
        return [(name, _PLACES[weight], _PLACES[bias], count) for name, weight, bias, count in firsts]

    @property
    def children(self) -> set[str]:
        return {*self.norms, *self.projections}

    def read(self, module: Any) -> Weights:
        """The module's parameters, or views of them. This runs in every call, so it avoids `Module.__getattr__`."""
        parts, found = module._modules, [None] * len(_PLACES)
        for name, place, bias_place, count in _PARTS[self.name]:
            own = parts[name]._parameters
            if "weight" not in own or "bias" not in own:  # a parametrization, or FSDP, may have put attributes there
                own = {"weight": parts[name].weight, "bias": parts[name].bias}
            if count == 1:
                found[place], found[bias_place] = own["weight"], own["bias"]
                continue
            for first, stack in (0, own["weight"]), (MATRICES, own["bias"]):
                if stack is not None:
                    for field, view in zip(self.projections[name], stack.tensor_split(count), strict=True):
                        found[first + _PLACES[field]] = view
        return Weights(*found)  # type: ignore[arg-type]

    def eps(self, module: Any) -> tuple[float, float]:
        return module._modules[self.norms[0]].eps, module._modules[self.norms[1]].eps


def _flag(module: nn.Module) -> str | None:
    outgoing = getattr(module, "_outgoing", None)
    return None if outgoing is None else "outgoing" if outgoing else "incoming"


def _flow(module: nn.Module) -> object:
    return getattr(module, "flow", None)


def _class_name(module: nn.Module) -> str | None:
    names = (kind.__name__.lower() for kind in type(module).__mro__)
    return next((name[-8:] for name in names if name.endswith(("outgoing", "incoming"))), None)


_NORMS, _LAST = ("layer_norm_in", "layer_norm_out"), {"linear_g": ("gate",), "linear_z": ("out",)}
OPENFOLD = Layout(
    "OpenFold, Protenix and ESMFold",
    _NORMS,
    {"linear_a_p": ("a",), "linear_a_g": ("a_gate",), "linear_b_p": ("b",), "linear_b_g": ("b_gate",), **_LAST},
    _flag,
)
LAYOUTS = (
    OPENFOLD,
    Layout(
        "OpenFold (fused)", _NORMS, {"linear_ab_p": ("a", "b"), "linear_ab_g": ("a_gate", "b_gate"), **_LAST}, _flag
    ),
    Layout(
        "Boltz",
        ("norm_in", "norm_out"),
        {"p_in": ("a", "b"), "g_in": ("a_gate", "b_gate"), "g_out": ("gate",), "p_out": ("out",)},
        _class_name,
    ),
    Layout(
        "ESMFold2",
        ("norm_start", "norm_mix"),
        {"proj_bundle": ("a", "b", "a_gate", "b_gate"), "proj_gate": ("gate",), "proj_emit": ("out",)},
        _flow,
    ),
)
_PARTS = {layout.name: layout.places() for layout in LAYOUTS}


@dataclass(frozen=True)
class Recognised:
    layout: Layout
    direction: str
    parameters: tuple[str, ...]  # of `forward`: the pair, the mask, then options
    untried: tuple[str, ...]  # parts for which `check_own_forward` must wait until the first call


def is_plain(part: nn.Module) -> bool:
    """Only parameters are read, so whatever else would run in a call to `part` would be lost."""
    own = part.__dict__  # quicker than a module's attributes, since it has a `__getattr__`
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not (hooked or "forward" in own)


class CannotRun(ValueError):
    """A part raised where it is now. Protenix's norm, for one, runs only on a GPU."""


def check_own_forward(name: str, part: Any) -> None:
    """Projects subclass these layers to choose a precision or a kernel, so one is judged by what it computes."""
    if type(part).forward in (nn.Linear.forward, nn.LayerNorm.forward) or part.weight is None:
        return
    generator, device = torch.Generator().manual_seed(0), "cpu" if part.weight.is_meta else part.weight.device

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    x, given = draw(4, part.weight.shape[-1]), {key: draw(*value.shape) for key, value in part.named_parameters()}
    weight, bias = given["weight"], given.get("bias")
    if isinstance(part, nn.Linear):
        expected = functional.linear(x, weight, bias)
    else:
        expected = functional.layer_norm(x, weight.shape, weight, bias, part.eps)
    try:
        with torch.no_grad():
            found = torch.func.functional_call(part, given, x)
    except Exception as error:
        raise CannotRun(f"{name} is a {type(part).__name__}, whose forward fails on {device}: {error}") from error
    if found.shape != expected.shape or not (found - expected).norm() <= 2e-2 * expected.norm():
        raise ValueError(f"{name} is a {type(part).__name__}, whose forward computes something of its own")


def is_norm(part: Any) -> bool:
    """Whether a module is a LayerNorm, or of another class that stands for one."""
    if isinstance(part, nn.LayerNorm):
        return True
    has_parameters = all([key in part._parameters or hasattr(part, key) for key in ("weight", "bias")])
    return "LayerNorm" in type(part).__name__ and has_parameters and hasattr(part, "eps")


def check_parts(module: Any, layout: Layout) -> None:
    """Cheap enough for every call: an adapter or a hook may come at any time."""
    parts = module._modules
    for names, kind in (layout.norms, nn.LayerNorm), (layout.projections, nn.Linear):
        for name in names:
            if not is_plain(part := parts[name]):
                raise ValueError(f"{name} {_HOOKED}")
            if not (isinstance(part, kind) or (kind is nn.LayerNorm and is_norm(part))):
                raise ValueError(f"{name} is a {type(part).__name__}, not a {kind.__name__}")


def _check_whole(module: nn.Module, layout: Layout) -> tuple[str, ...]:
    """Returns the parts that cannot be tried before they are on a GPU."""
    if not is_plain(module):
        raise ValueError(f"it {_HOOKED}")
    if module._state_dict_hooks or module._load_state_dict_pre_hooks:
        raise ValueError("it has state_dict hooks, which a fused layer would skip")
    check_parts(module, layout)
    known = {f"{name}.{kind}" for name in layout.children for kind in ("weight", "bias")}
    tensors: dict[str, torch.Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if others := sorted(tensors.keys() - known):
        raise ValueError(f"it also holds {', '.join(others)}, which a fused layer would ignore")
    untried = []
    for name, part in module.named_children():
        if name in layout.children:
            try:
                check_own_forward(name, part)
            except CannotRun:
                if part.weight.is_cuda:
                    raise
                untried.append(name)
        elif not isinstance(part, nn.Sigmoid | nn.Identity):
            raise ValueError(f"it also holds {name}, a {type(part).__name__}, which a fused layer would ignore")
    return tuple(untried)


def recognise(module: nn.Module) -> Recognised:
    """Raises ValueError or TypeError with the reason, if the module cannot be adopted."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"it is a {type(module).__name__}, not a torch.nn.Module")
    children = {name for name, _ in module.named_children()}
    layout = next((layout for layout in LAYOUTS if layout.children <= children), None)
    if layout is None:
        raise ValueError(f"its parts are not named as in {'; '.join(layout.name for layout in LAYOUTS)}")
    untried = _check_whole(module, layout)
    found = layout.read(module)
    weights.check_weights(found, found.a.shape[-1], "output")
    if (direction := layout.direction(module)) not in ("outgoing", "incoming"):
        raise ValueError("it does not say whether it is outgoing or incoming")
    parameters = tuple(inspect.signature(module.forward).parameters)
    if len(parameters) < 2 or not {*parameters[2:]} <= {*IGNORED_OPTIONS, *IN_PLACE_OPTIONS}:
        raise ValueError(f"its forward takes ({', '.join(parameters)}), not a pair, a mask and known options")
    return Recognised(layout, str(direction), parameters, untried)
