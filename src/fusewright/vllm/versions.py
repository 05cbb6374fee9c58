"""The releases of vLLM that the plugin supports, and what differs between them. Importing this is cheap."""

import functools
from importlib import metadata
from typing import Any

OLDEST, NEWEST = (0, 26), (0, 36)


@functools.cache
def installed() -> tuple[int, ...]:
    return tuple(int(part) for part in metadata.version("vllm").split(".")[:2])


def check() -> None:
    """The plugin subclasses vLLM's internals, which change in every release, so only tested ones will do."""
    if installed() not in (OLDEST, NEWEST):
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
        raise RuntimeError(
            f"fusewright cannot serve this checkpoint in vLLM {metadata.version('vllm')}; accepted: vLLM {oldest} or"
            f" {newest}. Run `pip install 'vllm=={newest}.*'`"
        )


def backend_name(name: str) -> str:
    """0.26 has a closed list of attention backends, with one place for a plugin's."""
    return "CUSTOM" if installed() == OLDEST else name


def register_backend(name: str, path: str) -> Any:
    """Returns the member of `AttentionBackendEnum` that selects the class at `path`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    name = backend_name(name)
    register_backend(AttentionBackendEnum[name] if name in AttentionBackendEnum.__members__ else name, path)
    return AttentionBackendEnum[name]


class ExpertsMethodDefaults:
    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        """0.26 asks for an all-to-all kernel. With none, vLLM gathers and scatters tokens itself, as 0.36 does."""
