"""How many bits each matrix gets."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from fusewright.formats import affine
from fusewright.models.checkpoints.architectures import Architecture
from fusewright.models.checkpoints.sources import Packing
from fusewright.runtime import checks

DENSE, ROUTER_BITS = 16, 8
ROUTERS = (".gate.weight", ".shared_expert_gate.weight")


def _check_bits(name: str, bits: int) -> None:
    checks.integer(name, bits, 1)
    checks.option(name, bits, (*affine.BITS, DENSE))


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

    def assign(self, columns: Mapping[str, int], architecture: Architecture) -> dict[str, Packing]:
        """From the number of columns of each matrix that can be packed, the packing of those that will be."""
        packings, idle = {}, dict(self.patterns)
        for name, count in columns.items():
            bits = max(self.bits, ROUTER_BITS) if name.endswith(ROUTERS) else self.bits
            for pattern, width in self.patterns.items():
                if any(fnmatchcase(f".{alias}.", f"*.{pattern}.*") for alias in (name, architecture.stored_name(name))):
                    bits = width
                    idle.pop(pattern, None)
            groups = [size for size in affine.GROUP_SIZES if size <= self.group_size and count % size == 0]
            if bits != DENSE and groups:
                packings[name] = Packing(int(bits), max(groups))
        if idle:
            kinds = dict.fromkeys(".".join(name.split(".")[3:-1]) or name.split(".")[-2] for name in columns)
            raise ValueError(
                f"the pattern {next(iter(idle))!r} matches no matrix that can be packed;"
                f" accepted: parts of a name, such as layers.0 or these: {', '.join(kinds)}"
            )
        return packings
