"""Tiny checkpoints, and ways to edit them and to compare their logits."""

import functools
import json
import shutil

import numpy
import pytest
import torch
from support.checkpoints import VOCABULARY, write_published, write_tiny

# One of each way to store a model. test_registry.py runs over all of them.
KINDS = "llama", "qwen3", "qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "deepseek_v2", "deepseek_v3"


@pytest.fixture(params=KINDS)
def model_type(request):
    return request.param


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def make_checkpoint(transformers):
    return write_tiny


@pytest.fixture(scope="session")
def original(transformers, tmp_path_factory):
    """The folder of an architecture's checkpoint as it is published, which tests share and must not change."""

    @functools.cache
    def folder_of(model_type):
        remote = dict(auto_map={"AutoConfig": "remote.Config"}) if "deepseek" in model_type else {}  # never to be run
        write_published(folder := tmp_path_factory.mktemp(model_type), model_type, **remote)
        return folder

    return folder_of


@pytest.fixture
def edited(tmp_path):
    """A copy of a checkpoint of one file, after `change(tensors)` and with other settings."""

    def edit(source, change=None, **settings):
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file

        folder = shutil.copytree(source, tmp_path / "edited")
        (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
        if change:
            change(tensors := load_file(source / "model.safetensors"))
            metadata = safe_open(source / "model.safetensors", "pt").metadata()
            save_file(
                {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", metadata
            )
        return folder

    return edit


@pytest.fixture
def ids():
    return torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def logits(ids):
    return torch.no_grad()(lambda model: model(ids.to(model.device)).logits.cpu())


@pytest.fixture
def distance():
    """The relative L2 error of the worst token."""
    return lambda ours, theirs: ((ours.float() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item()


@pytest.fixture(scope="session")
def mlx_lm():
    module = pytest.importorskip("mlx_lm")
    pytest.importorskip("mlx.core").disable_compile()  # on a CPU, compiling calls a C++ compiler
    return module


@pytest.fixture
def mlx_logits(mlx_lm, ids):
    """In fp32: MLX's 16-bit path rounds each weight twice."""
    import mlx.core as mx

    def run(folder):
        model, _ = mlx_lm.load(str(folder))
        model.set_dtype(mx.float32)
        return torch.from_numpy(numpy.array(model(mx.array(ids.numpy()))))

    return run
