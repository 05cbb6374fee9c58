"""Calibration: what it measures, what it gains, and the texts that it takes."""

import weakref

import pytest
import torch
from support.checkpoints import VOCABULARY

from fusewright import models
from fusewright.models import architectures
from fusewright.models.checkpoints import calibration
from fusewright.models.checkpoints.reading import Checkpoint
from fusewright.models.checkpoints.widths import Widths


def opened(folder):
    return Checkpoint(folder, Widths(4, 64, None), None, torch.device("cpu"))


def words(count):
    drawn = torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(0))
    return " ".join(f"w{index}" for index in drawn.tolist())


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text(words(300))
    return file


@pytest.mark.parametrize("model_type", architectures.registry())
def test_it_sees_the_inputs_of_the_whole_model_with_one_matrix_in_memory(model_type, original, ids):
    checkpoint, held = opened(original(model_type)), []

    def read(slot):
        weights = checkpoint.as_stored().read(slot)
        if slot.packable and isinstance(weight := weights[slot.name], torch.Tensor):
            assert not any(earlier() is not None for earlier in held)
            weights[slot.name] = weight.float()
            held.append(weakref.ref(weights[slot.name].untyped_storage()))
        return weights

    found = calibration.measure(checkpoint, ids, read)
    model, seen = models.load(original(model_type), dtype=torch.float32, device="cpu"), {}
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear:
            module.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({f"{name}.weight": inputs[0]}))
    with torch.no_grad():
        model(ids, use_cache=False)
    if model.config.tie_word_embeddings:
        seen["model.embed_tokens.weight"] = seen.pop("lm_head.weight")
    assert held and len(seen) > 8
    for name, x in seen.items():
        squares = x.flatten(0, -2).square().mean(0)
        expected = squares / squares.mean() + calibration.FLOOR
        torch.testing.assert_close(found[name][0] / found[name].mean(), expected / expected.mean(), rtol=2e-2, atol=0)
    assert all("embed_" in name for name in checkpoint.packings.keys() - found.keys())


def test_each_expert_has_its_own_tokens_and_an_idle_one_has_the_tables():
    x, expert_ids = torch.tensor([[2.0, 0.0], [0.0, 2.0]]).repeat(500, 1), torch.tensor([2, 0]).repeat(500)
    expected = torch.tensor([[0.0, 4.0], [2.0, 2.0], [4.0, 0.0]])
    torch.testing.assert_close(calibration.importance_of(x, expert_ids, 3), expected, rtol=0, atol=0.06)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "deepseek_v3"])
def test_a_model_with_large_channels_gains_in_the_same_format(model_type, original, edited, text, tmp_path, device):
    def enlarge(tensors):
        for name, weight in tensors.items():
            if name.endswith("norm.weight"):
                weight[:] *= 0.25
                weight[::32] *= 24

    folder, ids = edited(original(model_type), enlarge), torch.arange(3, VOCABULARY, device=device).view(3, -1)
    plain = models.quantize(folder, tmp_path / "plain", bits=4, device=device)
    fitted = models.quantize(folder, tmp_path / "fitted", bits=4, device=device, calibration=text)
    with torch.no_grad():
        exact, *rounded = (
            models.load(each, dtype=torch.float32, device=device)(ids).logits for each in (folder, plain, fitted)
        )
    before, after = ((logits - exact).norm(dim=-1).median() for logits in rounded)
    assert after < 0.8 * before
    for name in "config.json", "model.safetensors.index.json":
        assert (plain / name).read_text() == (fitted / name).read_text()


def test_a_long_text_is_sampled_from_end_to_end(original, tmp_path):
    (file := tmp_path / "long.txt").write_text("\ufeff" + "w5 " * 10**6 + "w7\r\n" * 10**6, encoding="utf-8")
    ids = calibration.windows(calibration.read_text(file), opened(original("llama")))
    assert len(ids) == calibration.MAX_WINDOWS and ids[0, 0] == 5
    assert (ids == 7).float().mean() == pytest.approx(0.5, abs=0.05)


def test_the_text_that_ships_is_read_whole():
    assert calibration.read_text(True) == calibration.TEXT.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "content, options, error, message",
    [
        (b"w3 w4", {}, ValueError, "has 2 tokens; accepted: 128 or more"),
        (b"", {}, ValueError, "has 0 tokens"),
        (b"\xff\xfe\x00", {}, ValueError, "text.txt is not text in UTF-8"),
        (None, dict(calibration="absent.txt"), FileNotFoundError, "absent.txt"),
        (None, dict(calibration=3), TypeError, "calibration is a int"),
        (None, dict(bits=16), ValueError, "no matrix"),
    ],
)
def test_a_bad_text_is_named_and_nothing_is_written(original, text, tmp_path, content, options, error, message):
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(error, match=message):
        models.quantize(original("llama"), tmp_path / "out", **dict(calibration=text) | options)
    assert not list((tmp_path / "out").glob("*"))
