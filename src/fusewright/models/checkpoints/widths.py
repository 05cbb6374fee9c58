"""How many bits each matrix of a model gets."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from fusewright.formats import affine
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.models.checkpoints.sources import Packing
from fusewright.runtime import checks

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
DENSE, ROUTER_BITS = 16, 8
ROUTERS = (".gate.weight", ".shared_expert_gate.weight")
MIN_UNIFORM_BITS = 4  # below this, the matrices that suffer most get more
SENSITIVE_BITS = 6


def _check_bits(name: str, bits: int) -> None:
    checks.integer(name, bits, 1)
    checks.option(name, bits, (*affine.BITS, DENSE))


def _least_bits(slot: Slot, skeleton: Skeleton) -> int:
    """For a model below 4 bits. In one with experts, all else is a small part of the weights."""
    if skeleton.experts:
        return SENSITIVE_BITS if slot.experts is None else 1
    if slot.name == f"{EMBEDDING if skeleton.config.tie_word_embeddings else HEAD}.weight":
        return SENSITIVE_BITS
    return MIN_UNIFORM_BITS if ".self_attn." in slot.name or ".linear_attn." in slot.name else 1


def kind_of(name: str) -> str:
    """A weight's module, within its layer if it has one."""
    return ".".join(name.split(".")[3:-1]) or name.split(".")[-2]


class Widths:
    """A default, and patterns that override it. Each pattern is whole dotted parts of a name; the last match wins."""

    def __init__(self, bits: int, group_size: int, patterns: Mapping[str, int] | None) -> None:
        _check_bits("bits", bits)
        checks.integer("group_size", group_size, 1)
        checks.option("group_size", group_size, affine.GROUP_SIZES)
        if not isinstance(patterns, Mapping | None):
            raise TypeError(f"widths is a {type(patterns).__name__}; accepted: a dict from patterns to bits")
        self.bits, self.group_size, self.patterns = bits, group_size, dict(patterns or {})
        for pattern, width in self.patterns.items():
            _check_bits(f"the width of {pattern!r}", width)

    def _default(self, slot: Slot, skeleton: Skeleton) -> int:
        experts = skeleton.architecture.experts
        if experts and slot.name.endswith((*ROUTERS, f".{experts.router}.weight")):
            return max(self.bits, ROUTER_BITS)
        return max(self.bits, _least_bits(slot, skeleton)) if self.bits < MIN_UNIFORM_BITS else self.bits

    def assign(self, skeleton: Skeleton, packed: Collection[str] = ()) -> dict[str, Packing]:
        """The packing of each matrix that will be packed, but for those that are `packed` already."""
        architecture = skeleton.architecture
        matrices = {
            name: (slot, shape[-1])
            for slot in skeleton.slots
            if slot.packable and 0 not in slot.shape and slot.name not in packed
            for name, shape in (
                architecture.latent_tables(slot.name, skeleton.config) or {slot.name: slot.shape}
            ).items()
        }
        packings, idle = {}, dict(self.patterns)
        for name, (slot, columns) in matrices.items():
            bits = self._default(slot, skeleton)
            for pattern, width in self.patterns.items():
                if any(fnmatchcase(f".{alias}.", f"*.{pattern}.*") for alias in (name, architecture.stored_name(name))):
                    bits = width
                    idle.pop(pattern, None)
            groups = [size for size in affine.GROUP_SIZES if size <= self.group_size and columns % size == 0]
            if bits != DENSE and groups:
                packings[name] = Packing(int(bits), max(groups))
        if idle:
            raise ValueError(
                f"the pattern {next(iter(idle))!r} matches no matrix that can be packed; accepted: parts of a name,"
                f" such as layers.0 or these: {', '.join(dict.fromkeys(map(kind_of, matrices)))}"
            )
        return packings


def summary(packings: Mapping[str, Packing]) -> str:
    """Such as "3 bits: mlp; 4 bits: self_attn". A module whose matrices differ is listed by matrix."""
    widths: dict[str, set[int]] = {}
    for name, packing in packings.items():
        parts = kind_of(name).split(".")
        for count in range(1, len(parts) + 1):
            widths.setdefault(".".join(parts[:count]), set()).add(packing.bits)
    kinds: dict[int, dict[str, None]] = {}
    for name, packing in sorted(packings.items(), key=lambda item: item[1].bits):
        whole = (kind for kind, bits in widths.items() if len(bits) == 1 and f"{kind_of(name)}.".startswith(f"{kind}."))
        kinds.setdefault(packing.bits, {})[next(whole, kind_of(name))] = None
    return "; ".join(f"{bits} bit{'s' * (bits > 1)}: {', '.join(names)}" for bits, names in kinds.items())
