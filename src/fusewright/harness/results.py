"""A benchmark run: its measurements, what follows from them, and its JSON file."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fusewright.harness.benchmarking import Entry, Measurement


@dataclass(frozen=True)
class Group:
    """Geometric means over the right answers among cases whose names agree up to the last "/"."""

    family: str
    name: str
    cases: int
    microseconds: float
    share_of_ceiling: float | None
    peer_microseconds: dict[str, float]  # only peers that ran every one of those cases
    speedups: dict[str, float]


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if len(present) == len(values) else None


def _group(family: str, name: str, members: Sequence[Measurement]) -> Group:
    ours = statistics.geometric_mean(member.ours.microseconds or 0 for member in members)
    means = {peer: _mean([m.peers.get(peer, Entry()).microseconds for m in members]) for peer in members[0].peers}
    peers = {peer: mean for peer, mean in means.items() if mean}
    share = _mean([member.share_of_ceiling for member in members])
    return Group(family, name, len(members), ours, share, peers, {peer: mean / ours for peer, mean in peers.items()})


@dataclass
class Run:
    device: str
    method: str  # what was timed, and how
    date: str
    commit: str | None
    versions: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)

    def right(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if not measurement.ours.problem]

    def groups(self) -> list[Group]:
        members = defaultdict(list)
        for measurement in self.right():
            members[measurement.family, measurement.name.rpartition("/")[0]].append(measurement)
        return [_group(family, name, cases) for (family, name), cases in members.items() if len(cases) > 1]

    def add_ratios(self, family: str, pairs: Mapping[str, tuple[str, str]]) -> None:
        times = {m.name: m.ours.microseconds for m in self.right() if m.family == family}
        for label, (first, second) in pairs.items():
            if (numerator := times.get(first)) and (denominator := times.get(second)):
                self.ratios[label] = numerator / denominator


DERIVED = ("speedups", "share_of_ceiling")


def save(path: Path, run: Run) -> None:
    document = dataclasses.asdict(run)
    for stored, measurement in zip(document["measurements"], run.measurements, strict=True):
        stored.update({name: getattr(measurement, name) for name in DERIVED})
    document["groups"] = [dataclasses.asdict(group) for group in run.groups()]
    path.write_text(json.dumps(document, indent=1) + "\n")


def load(path: Path) -> Run:
    try:
        document = json.loads(path.read_text())
        del document["groups"]
        run = Run(**{**document, "measurements": []})
        for stored in document["measurements"]:
            fields = {name: value for name, value in stored.items() if name not in DERIVED}
            fields["ours"] = Entry(**stored["ours"])
            fields["peers"] = {name: Entry(**entry) for name, entry in stored["peers"].items()}
            run.measurements.append(Measurement(**fields))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} was not written by `fusewright bench --json` ({error})") from error
    return run
