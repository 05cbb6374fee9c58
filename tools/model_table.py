"""Makes the README's table of models from the registry of architectures."""

from pathlib import Path

from fusewright.models import architectures

README = Path(__file__).parents[1] / "README.md"
START, END = "<!-- make readme: models -->\n", "<!-- end -->"


def _row(model_type: str) -> list[str]:
    """For a text model, and the types that run as it."""
    registry = architectures.registry()
    text = registry[model_type]
    kin = {model_type: text} | {name: each for name, each in registry.items() if model_type in each.runs_as}
    titles = dict.fromkeys(each.title for each in kin.values() if each is text or each.runs_as[0] == model_type)
    names = [f"`{name}`" + "†" * bool(each.towers) for name, each in kin.items()]
    return [", ".join(titles), ", ".join(names), "yes" if text.experts else "", "yes" if text.assemble else "no"]


def table() -> str:
    rows = [_row(name) for name, each in architectures.registry().items() if not each.runs_as]
    lines = ["Models", "`model_type`", "Experts", "Fused step"], ["---"] * 4, *rows
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def refreshed(page: str) -> str:
    before, rest = page.split(START)
    return before + START + table() + rest[rest.index(END) :]


if __name__ == "__main__":
    README.write_text(refreshed(README.read_text(encoding="utf-8")), encoding="utf-8")
