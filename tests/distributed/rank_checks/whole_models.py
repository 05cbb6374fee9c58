"""`models.load` and `models.generate` with a mesh."""

import contextlib
import gc
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fusewright import distributed, models
from fusewright.harness import accuracy
from fusewright.harness.inputs import Inputs
from fusewright.models.checkpoints.shards import Stored
from rank_checks.common import FP32, within


def checkpoint(name):
    return Path(os.environ["CHECKPOINTS"]) / name


def bytes_read(load):
    """The model, and how many bytes of experts it took from disk."""
    with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        model = load()
    pieces = [call.args[0] for call in read.call_args_list]
    return model, sum(piece.nbytes for piece in pieces if re.search(r"\.(experts|switch_mlp)\.", piece.name))


def loading(world):
    mesh, own = init_device_mesh("cpu", (world.size,)), distributed.share(5)
    ids = Inputs(world.device).integers(96, 2, 6)
    for name, bits in ("packed", None), ("original", 4), ("original", None):
        whole, everything = bytes_read(lambda: models.load(checkpoint(name), bits=bits, dtype=FP32, device="cpu"))  # noqa: B023
        model, share = bytes_read(lambda: models.load(checkpoint(name), bits=bits, dtype=FP32, mesh=mesh))  # noqa: B023
        assert share * 5 == everything * (own.stop - own.start) > 0
        ours, theirs = (each(ids, labels=ids) for each in (model, whole))
        within(accuracy.relative_error(ours.logits, theirs.logits), accuracy.SINGLE_PRECISION)
        norms = [each.model.layers[0].input_layernorm.weight for each in (model, whole)]
        within(accuracy.relative_error(*torch.autograd.grad((ours.loss, theirs.loss), norms)), 1e-4)
    with pytest.raises(ValueError, match="only its rank's experts"):
        model.save_pretrained(world.folder / "saved")
    with pytest.raises(FileNotFoundError, match="absent"):
        models.load(checkpoint("absent" if world.is_last else "packed"), mesh=mesh)
    with pytest.raises(ValueError, match=f"has 0 experts for {world.size} ranks"):
        models.load(checkpoint("dense"), mesh=mesh)
    with pytest.raises(ValueError, match="bits is 3 on rank"):
        models.load(checkpoint("original"), bits=4 - world.is_last, mesh=mesh)


def generating(world):
    whole, model = (models.load(checkpoint("packed"), device=world.device, mesh=m) for m in (None, dist.group.WORLD))
    prompts, options = [[5, 9, 3, 7], [11, 4]], dict(max_new_tokens=6, stop_tokens=())
    result = models.generate(model, prompts, **options)
    assert result.obstacle is None and result.graphed == (dist.get_backend() == "nccl")
    for prompt, tokens in zip(prompts, result.tokens, strict=True):
        # Rounding may break a near tie either way, so each token need only be close to a single process's best.
        with torch.no_grad():
            logits = whole(torch.tensor([prompt + tokens[:-1]], device=world.device)).logits[0, len(prompt) - 1 :]
        within((logits.amax(1) - logits[range(6), tokens]).float() / logits.float().std(), 0.1)

    torch.manual_seed(world.rank)
    dist.all_gather_object(
        sampled := [None] * world.size, models.generate(model, prompts, temperature=5.0, **options).tokens
    )
    assert sampled == [sampled[0]] * world.size and sampled[0] != result.tokens
    if world.size > 1:
        with pytest.raises(ValueError, match="the prompts' checksum"):
            models.generate(model, [5, 9 + world.is_last], **options)
        hooks = model.model.norm.register_forward_hook(lambda *_: None) if world.is_last else contextlib.nullcontext()
        with hooks, pytest.raises(ValueError, match="the step is the model's own forward .*hook"):
            models.generate(model, prompts, **options)
    if result.graphed:
        with pytest.raises(BrokenPipeError) as held:  # whose traceback must not keep the graph from ending the group
            models.generate(model, prompts[0], on_token=mock.Mock(side_effect=[0, 0, 0, BrokenPipeError]), **options)
        assert held.traceback and not any(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects())
