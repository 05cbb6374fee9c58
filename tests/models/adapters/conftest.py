"""Tiny packed models, and transformers' own with the same weights dequantised."""

import functools

import pytest
import torch
from support.checkpoints import write_tiny

from fusewright import models


@pytest.fixture(scope="session")
def peft():
    return pytest.importorskip("peft", "0.22")


@pytest.fixture(scope="session")
def folder_of(peft, tmp_path_factory):
    """A checkpoint at 4 bits, which tests share and must not change."""

    @functools.cache
    def packed(model_type, **changes):
        folder = tmp_path_factory.mktemp(model_type)
        write_tiny(folder / "dense", model_type, **changes)
        models.quantize(folder / "dense", folder / "packed", bits=4, group_size=32)
        return folder / "packed"

    return packed


@pytest.fixture(scope="session")
def load(folder_of):
    def packed(model_type="llama", dtype=torch.float32, device="cpu", **changes):
        return models.load(folder_of(model_type, **changes), dtype=dtype, device=device)

    return packed


@pytest.fixture(scope="session")
def dequantized():
    def stock(packed):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_config(packed.config, dtype=packed.dtype)
        for name, weight in model.named_parameters():
            path, _, leaf = name.rpartition(".")
            weight.data.copy_(getattr(packed.get_submodule(path), leaf))
        return model.eval()

    return stock
