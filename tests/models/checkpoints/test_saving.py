import contextlib
import itertools
import os
import shutil

import pytest
import torch

from fusewright import models
from fusewright.models.checkpoints import staging


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def model(original):
    return models.load(original("qwen3"), bits=4)


def test_saving_and_quantize_write_the_same_checkpoint(model_type, original, tmp_path):
    models.load(original(model_type), bits=4).save_pretrained(tmp_path / "saved")
    saved, streamed = contents(tmp_path / "saved"), contents(models.quantize(original(model_type), tmp_path / "out"))
    assert saved.keys() == streamed.keys() >= {"tokenizer.json", "generation_config.json"}
    assert saved["model.safetensors"] == streamed["model.safetensors"]
    assert len({file.stat().st_mode for file in (tmp_path / "saved").iterdir()}) == 1


def test_saving_over_its_own_checkpoint_keeps_other_files(model, logits, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    for name in ("notes.txt", "tokenizer.json"):
        (tmp_path / name).write_text("mine")
    model = models.load(tmp_path, device="cpu")
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "tokenizer.json").read_text() == "mine"
    assert torch.equal(logits(models.load(tmp_path, device="cpu")), logits(model))


def test_an_original_is_never_replaced(model, original, edited):
    before = contents(folder := edited(original("qwen3")))
    with pytest.raises(FileExistsError, match="model.safetensors is not in MLX's layout"):
        model.save_pretrained(folder)
    with pytest.raises(FileExistsError, match="holds no checkpoint"):
        models.quantize(folder, folder)
    assert contents(folder) == before


@pytest.mark.parametrize("is_killed", [False, True], ids=["interrupted", "killed"])
def test_a_save_that_stops_at_any_step_leaves_the_old_or_the_new(is_killed, model, original, tmp_path, monkeypatch):
    """A kill runs no clean-up, so the folder is copied as it is at that moment."""
    models.load(original("qwen3"), bits=8).save_pretrained(tmp_path / "old", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "new", max_shard_size="70KB")
    old, new, outcomes = contents(tmp_path / "old"), contents(tmp_path / "new"), []
    for stop in itertools.count():
        folder, steps = shutil.copytree(tmp_path / "old", tmp_path / f"{stop}"), itertools.count()
        left = tmp_path / f"{stop}-killed" if is_killed else folder

        def stopping(function, folder=folder, left=left, steps=steps, stop=stop):
            def step(*arguments, **options):
                if next(steps) == stop:
                    if is_killed:
                        shutil.copytree(folder, left)
                    raise KeyboardInterrupt
                return function(*arguments, **options)

            return step

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            model.save_pretrained(folder, max_shard_size="70KB")
            break

        def visible(left=left):
            return {name: data for name, data in contents(left).items() if not name.startswith(".")}

        assert visible() in (old, new) or "config.json" not in visible()  # what mlx-lm would find
        bits = models.load(left, device="cpu").lm_head.packed.bits
        assert visible() == {8: old, 4: new}[bits]
        outcomes.append(bits)
    assert outcomes == sorted(outcomes, reverse=True) and {4, 8} == set(outcomes)


def test_a_full_disk_leaves_the_old_checkpoint(model, tmp_path):
    resource = pytest.importorskip("resource")
    model.save_pretrained(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="shard 1 could not be written"), contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_the_next_save_clears_what_a_killed_one_left(model, tmp_path):
    (tmp_path / staging.WRITING).mkdir()
    (tmp_path / staging.WRITING / "7").write_text("half a shard")
    (tmp_path / staging.LOCK).touch()
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob(".*")) and not (tmp_path / "7").exists()


def test_two_saves_cannot_write_to_one_folder(model, tmp_path):
    with staging.staged(tmp_path) as staged:
        (staged / "first").touch()
        with pytest.raises(BlockingIOError, match="another save"):
            model.save_pretrained(tmp_path)
    assert list(contents(tmp_path)) == ["first"]


def test_what_cannot_be_saved_raises(model, tmp_path):
    with pytest.raises(ValueError, match="variant is given"):
        model.save_pretrained(tmp_path, variant="fp16")
    model.save_pretrained(tmp_path, is_main_process=False)
    model.model.layers[0].mlp.adapter = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match="mlp.adapter.weight has no place"):
        model.save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_opening_a_folder_moves_no_files_from_outside_it(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").write_text("mine")
    (tmp_path / "model" / staging.WRITTEN).symlink_to(tmp_path / "other")
    with pytest.raises(ValueError, match="through a link"):
        models.load(tmp_path / "model")
    assert contents(tmp_path / "other") == {"notes.txt": b"mine"}
