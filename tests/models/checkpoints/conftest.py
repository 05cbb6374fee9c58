"""Tiny checkpoints of each architecture, with configs in the form that the published models have."""

import functools
import json
import shutil

import numpy
import pytest
import torch

VOCABULARY = 96
YARN = dict(
    type="yarn", factor=40, original_max_position_embeddings=8, beta_fast=32, beta_slow=1, mscale=0.707,
    mscale_all_dim=0.707,
)  # fmt: skip
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=2, max_position_embeddings=320, rms_norm_eps=1e-6, rope_theta=500.0, hidden_act="silu",
    tie_word_embeddings=False, torch_dtype="bfloat16", bos_token_id=1, eos_token_id=2,
)  # fmt: skip
QWEN = dict(
    head_dim=64, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, decoder_sparse_step=1,
    num_key_value_heads=1,
)  # fmt: skip
DEEPSEEK = dict(
    n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, n_shared_experts=2, first_k_dense_replace=1,
    kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=32, n_group=4, topk_group=2,
    routed_scaling_factor=2.5, rope_scaling=YARN, auto_map={"AutoConfig": "remote.Config"},
)  # fmt: skip
SETTINGS = {
    "llama": dict(attention_bias=True, mlp_bias=True, rope_scaling=LLAMA3 | dict(original_max_position_embeddings=32)),
    "qwen3": dict(head_dim=32, tie_word_embeddings=True),
    "qwen3_moe": QWEN | dict(norm_topk_prob=True, mlp_only_layers=[0]),
    "qwen3_next": QWEN | dict(
        norm_topk_prob=False, mlp_only_layers=[], full_attention_interval=2, partial_rotary_factor=0.25,
        shared_expert_intermediate_size=64, linear_num_value_heads=4, linear_num_key_heads=2, linear_key_head_dim=32,
        linear_value_head_dim=32, linear_conv_kernel_dim=4,
    ),
    "mixtral": dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=64),
    "granitemoe": dict(
        num_local_experts=8, num_experts_per_tok=2, intermediate_size=64, tie_word_embeddings=True, logits_scaling=6.0,
        attention_multiplier=0.1, embedding_multiplier=12.0, residual_multiplier=0.6, attention_bias=False,
    ),
    "deepseek_v2": DEEPSEEK | dict(q_lora_rank=None, topk_method="group_limited_greedy", norm_topk_prob=False),
    "deepseek_v3": DEEPSEEK | dict(q_lora_rank=64, topk_method="noaux_tc", norm_topk_prob=True),
}  # fmt: skip


@pytest.fixture(params=SETTINGS)
def model_type(request):
    return request.param


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def make_checkpoint(transformers):
    """Writes a random model as transformers saves it, and returns the model. No weight is left at 0 or 1."""
    import tokenizers

    def make(folder, model_type, saving=None, **changes):
        settings = COMMON | SETTINGS[model_type] | changes | dict(model_type=model_type)
        text = json.dumps(settings)
        del settings["torch_dtype"]
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
        generator = torch.Generator().manual_seed(0)
        for module in model.modules():
            if hasattr(module, "e_score_correction_bias"):  # in fp32, as published
                module.e_score_correction_bias = module.e_score_correction_bias.float()
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.dim() == 1:
                tensor.copy_(noise / 8 + (0 if name.endswith("A_log") else tensor))
            else:
                tensor.copy_((noise / tensor.shape[-1] ** 0.5).bfloat16())
        model.save_pretrained(folder, **saving or {})
        (folder / "config.json").write_text(text)
        words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2").save_pretrained(folder)
        return model.eval()

    return make


@pytest.fixture(scope="session")
def original(make_checkpoint, tmp_path_factory):
    """The folder of an architecture's 16-bit checkpoint, which tests share and must not change."""

    @functools.cache
    def folder_of(model_type):
        make_checkpoint(folder := tmp_path_factory.mktemp(model_type), model_type)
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
