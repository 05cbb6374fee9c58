import pytest
import torch

from fusewright import rope

transformers = pytest.importorskip("transformers")
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek  # noqa: E402
from transformers.models.llama import modeling_llama as llama  # noqa: E402
from transformers.models.minicpm3 import modeling_minicpm3 as minicpm3  # noqa: E402

SHORT, LONG = [1 + i / 8 for i in range(16)], [1 + i * i / 7 for i in range(16)]


def rows_of(embedding, positions):
    cos, sin = embedding(torch.zeros(1), positions[None])
    return torch.cat((cos[0].chunk(2, dim=-1)[0], sin[0].chunk(2, dim=-1)[0]), dim=-1)


def assert_same_rows(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def deepseek_config(**scaling):
    parameters = dict(rope_type="yarn", rope_theta=1e4, factor=40.0, original_max_position_embeddings=4096, **scaling)
    return transformers.DeepseekV3Config(max_position_embeddings=163840, rope_parameters=parameters)


def test_plain():
    config = transformers.LlamaConfig(rope_parameters=dict(rope_type="default", rope_theta=5e5))
    positions = torch.arange(0, 8192, 13)
    assert_same_rows(rope.table(8192, 128, base=5e5)[positions], rows_of(llama.LlamaRotaryEmbedding(config), positions))


@pytest.mark.parametrize(
    "scaling",
    [
        {},
        dict(mscale=1.0, mscale_all_dim=1.0),
        dict(mscale=1.0, mscale_all_dim=0.707),
        dict(mscale=0.707),
        dict(attention_factor=1.5, beta_fast=16.0, beta_slow=2.0, truncate=False),
        dict(beta_fast=1.0, beta_slow=1.0, truncate=False),
    ],
    ids=str,
)
def test_yarn(scaling):
    positions = torch.arange(0, 40000, 37)
    table = rope.yarn_table(40000, 64, factor=40.0, original_length=4096, **scaling)
    assert_same_rows(
        table[positions], rows_of(deepseek.DeepseekV3RotaryEmbedding(deepseek_config(**scaling)), positions)
    )


def test_deepseek_softmax_scale():
    with torch.device("meta"):
        layer = deepseek.DeepseekV3Attention(deepseek_config(mscale=0.707, mscale_all_dim=0.707), 0)
    assert 192**-0.5 * rope.yarn_mscale(40, 0.707) ** 2 == pytest.approx(layer.scaling)


@pytest.mark.parametrize(
    ("length", "scaling"), [(64, {}), (512, {}), (512, dict(factor=4.0)), (512, dict(attention_factor=1.1))], ids=str
)
def test_longrope(length, scaling):
    scaling = dict(short_factor=SHORT, long_factor=LONG, **scaling)
    parameters = dict(rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=64, **scaling)
    config = transformers.MiniCPM3Config(max_position_embeddings=length, rope_parameters=parameters)
    embedding = minicpm3.MiniCPM3RotaryEmbedding(config)
    table = rope.longrope_table(length, 32, original_length=64, **scaling)
    assert_same_rows(table[:64], rows_of(embedding, torch.arange(64)))
    assert_same_rows(table[64:], rows_of(embedding, torch.arange(length + 1))[:-1])


@pytest.mark.parametrize(
    ("style", "apply"),
    [("halves", deepseek.apply_rotary_pos_emb), ("interleaved_to_halves", deepseek.apply_rotary_pos_emb_interleave)],
)
def test_styles_are_those_of_transformers(device, style, apply):
    x, positions = torch.randn(5, 2, 64), torch.tensor([0, 1, 7, 30, 99])
    cos, sin = deepseek.DeepseekV3RotaryEmbedding(deepseek_config())(x, positions[None])
    expected, _ = apply(x[None], x[None], cos, sin, unsqueeze_dim=2)
    table = rope.yarn_table(100, 64, factor=40, original_length=4096, device=device)
    torch.testing.assert_close(rope.rotate(x.to(device), positions.to(device), table, style=style).cpu(), expected[0])


def test_narrow_table_is_the_rounded_wide_one():
    assert torch.equal(rope.table(3000, 8, dtype=torch.bfloat16), rope.table(3000, 8).bfloat16())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rope.table(8, 7), "width is 7"),
        (lambda: rope.table(0, 8), "length is 0"),
        (lambda: rope.table(8, 8, base=-1), "base is -1"),
        (lambda: rope.table(8, 8, dtype=torch.int32), "dtype is torch.int32"),
        (lambda: rope.yarn_table(8, 8, factor=0, original_length=4), "factor is 0"),
        (lambda: rope.longrope_table(8, 32, short_factor=[1], long_factor=LONG, original_length=4), "short_factor has"),
        (lambda: rope.longrope_table(8, 2, short_factor=[1], long_factor=[0], original_length=4), "long_factor is 0"),
    ],
)
def test_bad_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()
