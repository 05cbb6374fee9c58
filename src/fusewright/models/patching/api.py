"""`patch` and `unpatch`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from fusewright.models.patching import edits, table
from fusewright.models.patching.documents import text_models
from fusewright.models.patching.kind import Kind, Site
from fusewright.models.patching.report import Finding, Report
from fusewright.runtime import checks


def _check_options(options: Mapping[str, Any]) -> None:
    known = {name: values for kind in table.KINDS for name, values in kind.options.items()}
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"patch got the option {name!r}; accepted: {', '.join(known) or 'none'}")
        checks.option(name, value, known[name])


def _sites(model: nn.Module, options: Mapping[str, Any]) -> Iterator[tuple[str, Kind, Site]]:
    modules = dict(model.named_modules())
    covered: set[nn.Module] = set()
    for name, module in modules.items():
        if module in covered:
            continue
        path = name.split(".") if name else []
        for kind in table.KINDS:
            if kind.matches(module):
                ancestors = tuple(modules[".".join(path[:depth])] for depth in reversed(range(len(path))))
                chosen = {option: options.get(option, values[0]) for option, values in kind.options.items()}
                yield name, kind, Site(module, ancestors, chosen)
                if kind.whole:
                    covered.update(module.modules())


def patch(model: nn.Module, **options: Any) -> Report:
    """Swaps our operators into `model`, in place, and reports what was changed, and what was left and why.

    Parameters and their names stay as they are. A call that our operator would get wrong or slow down still runs the
    stock code. Patching again starts from the stock model, and an error leaves the stock model.
    """
    checks.instance("model", model, nn.Module, "a torch.nn.Module")
    _check_options(options)
    unpatch(model)
    found = [(name, kind, site, kind.unsupported(site)) for name, kind, site in _sites(model, options)]
    try:
        for _, kind, site, reason in found:
            if reason is None:
                kind.apply(site)
        text_models.guard(model)
    except BaseException:
        unpatch(model)
        raise
    return Report(tuple(Finding(name, kind.name, reason) for name, kind, _, reason in found))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    checks.instance("model", model, nn.Module, "a torch.nn.Module")
    for module in reversed(list(model.modules())):
        edits.undo(module)
