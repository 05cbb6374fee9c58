"""The plugin for vLLM, which calls `register` in each of its processes. docs/serving.md is the manual.

| File | Job |
|---|---|
| `config.py` | Recognises a checkpoint. Other models import only this, `versions.py` and `caches.py` |
| `source.py` | Opens it |
| `loader.py` | Builds vLLM's model, and calls the rest in order |
| `placing.py`, `cutting.py` | Find and cut out the part of each matrix that a rank holds |
| `linear.py`, `experts.py` | The quantised layers |
| `grouped.py`, `latent.py`, `caches.py` | The attention backends, and MLA's cache formats |
| `fusing/` | One kernel in place of several of vLLM's, around attention, norms and routers |
| `warming.py` | Compiles kernels before the first request |
| `versions.py`, `qwen3_5.py` | All that differs between vLLM's releases |
"""

import logging

__all__: list[str] = []


def register() -> None:
    """The `vllm.general_plugins` entry point. An error here would stop vLLM for every model."""
    from fusewright.vllm import versions

    try:
        from fusewright.vllm import config

        config.register()
    except Exception:
        if not (message := versions.refusal()):
            raise
        logging.getLogger(f"vllm.{__name__}").warning(message)  # this release lacks what recognises our checkpoints
