"""What `patch` did."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    module: str
    kind: str
    reason: str | None  # why it was left; None if it was changed


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]

    @property
    def changed(self) -> list[str]:
        """The names of the changed modules, as in `named_modules`."""
        return list(dict.fromkeys(finding.module for finding in self.findings if finding.reason is None))

    @property
    def left(self) -> dict[str, str]:
        """For each module that was recognised and left, wholly or as one of its kinds, the reason."""
        reasons = defaultdict(list)
        for module, _, reason in self.findings:
            if reason is not None:
                reasons[module].append(reason)
        return {module: "; ".join(each) for module, each in reasons.items()}

    def __str__(self) -> str:
        groups = defaultdict(list)
        for module, kind, reason in self.findings:
            groups[re.sub(r"\b\d+\b", "*", module), kind, reason].append(module or "the model")
        lines = []
        for (pattern, kind, reason), modules in groups.items():
            where = f"{pattern} ({len(modules)} layers)" if len(modules) > 1 else modules[0]
            lines.append(f"changed {kind}: {where}" if reason is None else f"left {kind}: {where}, because {reason}")
        return "\n".join(lines) or "found no layer of a known kind"
