"""vLLM's real engine with the plugin, against `models.load`. One process runs every job, and each test reads one."""

import json
import shutil

import pytest
import torch
from in_vllm import engines
from in_vllm.engines import LIMITS, ON_GPU, job, write_quantised
from support import integers

from fusewright.models import architectures

# Attention on a GPU, and MLA anywhere, needs 16 bits. fp16 has enough that a router's choice stays the same.
EXACT = "float16" if ON_GPU else "float32"
MIXED = dict(q_proj=2, k_proj=5, v_proj=16, o_proj=3, gate_proj=6, embed_tokens=8, lm_head=3)
UNIT_SCALING = dict(beta=0.0, original_max_position_embeddings=8)  # only vLLM's own MLA block can apply one
OTHER_ROUTING = dict(norm_topk_prob=False, routed_scaling_factor=7.0)
SPECULATION = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=2, prompt_lookup_min=1)
# An engine takes a second to start on a CPU, and most of a minute on a GPU, where it compiles.
TYPES = ("qwen3_moe", "deepseek_v3") if ON_GPU else tuple(architectures.registry())
OF_OTHER_TOOLS = "awq", "awq-experts", "autogptq", "gptq-experts", "gptq-v2", "compressed-experts", "compressed-int8"
on_a_cpu = pytest.mark.skipif(ON_GPU, reason="the same on a CPU, and slow to start on a GPU")


def edit_config(folder, change):
    settings = json.loads((folder / "config.json").read_text())
    change(settings)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def by_mlx_lm(folder):
    from mlx_lm import convert

    engines.write_tiny(folder / "dense", "qwen3_moe")
    convert(str(folder / "dense"), str(folder / "mlx"), quantize=True, q_mode="mxfp4")
    return folder / "mlx"


def by_another_tool(root, name):
    folder, _ = integers.write(root / name, name)
    kind = f"{integers.CASES[name].model_type.capitalize()}ForCausalLM"
    return edit_config(folder, lambda settings: settings.update(architectures=[kind]))


def other_jobs(root):
    def named(model_type, name):
        return edit_config(root / model_type / "dense", lambda settings: settings.update(architectures=[name]))

    latent, dense = root / "deepseek_v3/mlx", named("granitemoe", "GraniteMoeForCausalLM")
    old = edit_config(write_quantised(root / "old", "qwen3"), lambda settings: settings.pop("quantization_config"))
    options = dict(bits=3, group_size=32, widths=dict(down_proj=8))
    plain = root / "qwen3/mlx"
    draft = dict(method="draft_model", model=str(plain), num_speculative_tokens=2)
    return dict(
        mixed=job(write_quantised(root / "mixed", "glm4_moe", dict(widths=MIXED)), EXACT),
        dense_table=job(write_quantised(root / "table", "gpt_oss", dict(widths=dict(up_proj=16))), EXACT),
        old_config=job(old, EXACT),
        **{name: job(by_another_tool(root, name), EXACT, quantization="fusewright") for name in OF_OTHER_TOOLS},
        mlx_lm=job(by_mlx_lm(root / "mlx_lm"), EXACT),
        quantised_at_load=job(dense, EXACT, quantization="fusewright"),
        with_options=job(dense, EXACT, quantization="fusewright", model_loader_extra_config=options),
        named_backend=job(plain, EXACT, attention_backend="TRITON_ATTN"),
        unfused_latent=job(latent, "float16", hf_overrides=dict(llama_4_scaling=UNIT_SCALING)),
        fp8=job(latent, "float16", kv_cache_dtype="fp8", max_num_batched_tokens=128),
        fp8_ds_mla=job(latent, "bfloat16", kv_cache_dtype="fp8_ds_mla", max_num_batched_tokens=128),
        mxfp4=job(latent, "bfloat16", kv_cache_dtype="fusewright_mxfp4", max_num_batched_tokens=128),
        mxfp4_in_chunks=job(latent, "bfloat16", kv_cache_dtype="fusewright_mxfp4"),
        overridden=job(root / "glm4_moe/mlx", EXACT, hf_overrides=OTHER_ROUTING),
        drafted=job(plain, "float16", speculative_config=draft),
        mxfp4_without_mla=job(plain, "float16", kv_cache_dtype="fusewright_mxfp4"),
        pooling=job(plain, EXACT, runner="pooling", convert="embed"),
        requantised=job(latent, "float16", model_loader_extra_config=dict(bits=8)),
        wrong_option=job(dense, EXACT, quantization="fusewright", model_loader_extra_config=dict(bitz=8)),
        lost_bias=job(write_quantised(root / "bias", "minicpm3", attention_bias=True), EXACT),
        other_rope=job(write_quantised(root / "rope", "deepseek_v3", rope_interleave=False), "float16"),
        other_format=job(plain, EXACT, load_format="dummy"),
        stock=job(named("qwen3", "Qwen3ForCausalLM"), EXACT),
    )


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives a job and its result by its name."""
    root, jobs = tmp_path_factory.mktemp("engines"), {}
    for name in TYPES:
        dtype = "float16" if engines.is_latent(name) else EXACT
        # The tests' delta net keeps its states where vLLM cannot copy them.
        has_state = name.startswith(("qwen3_next", "qwen3_5"))
        jobs[name] = job(write_quantised(root / name, name), dtype, enable_prefix_caching=not has_state)
    for name in ("qwen3_moe", "deepseek_v3"):
        prompts = [[5, 6, 7] * 3, list(range(96))]  # whatever the second generates, it has seen before
        jobs[f"speculating_{name}"] = job(root / name / "mlx", "float16", prompts, speculative_config=SPECULATION)
    jobs |= {} if ON_GPU else other_jobs(root)
    results = engines.run(root, jobs)
    return lambda name: (jobs[name], results[name])


def check(ran, name, **loading):
    job, result = ran(name)
    assert engines.errors(job, result, **loading).max() < LIMITS[job["engine"]["dtype"]]
    return result


@pytest.mark.parametrize("model_type", TYPES)
def test_every_architecture_gives_the_logits_of_load(ran, model_type):
    assert {"moe.linear", "moe.embedding"} <= set(check(ran, model_type)["operators"]) or ON_GPU  # graphs hide calls


def test_a_wrong_answer_would_fail(ran):
    job, result = ran("qwen3_moe")
    shifted = job | dict(prompts=[[prompt[0] ^ 1, *prompt[1:]] for prompt in job["prompts"]])
    assert engines.errors(shifted, result).min() > 10 * LIMITS["float32"]


@pytest.mark.parametrize(
    ("name", "classes", "operators"),
    [
        ("qwen3_moe", {"grouped.Impl", "fusing.grouped.Fused"}, {"attention.decode", "attention.append"}),
        ("deepseek_v3", {"latent.Impl", "fusing.latent.Fused"}, {"mla.decode", "mla.rope_append", "mla.absorb"}),
    ],
)
def test_attention_and_experts_are_ours_with_no_flag(ran, name, classes, operators):
    _, result = ran(name)
    assert classes <= set(result["classes"])
    assert operators | {"moe.experts", "moe.route", "norm.add_rms"} <= set(result["operators"]) or ON_GPU


@on_a_cpu
def test_a_block_that_does_more_than_connect_its_layers_is_not_fused(ran):
    """Ministral 3 scales its queries, and Mistral is the same class without that."""
    assert ["fusing.grouped.Fused" in ran(name)[1]["classes"] for name in ("mistral", "ministral3")] == [True, False]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_speculated_tokens(ran, model_type):
    result = check(ran, f"speculating_{model_type}")
    assert ON_GPU or 3 in result["query_tokens"]


@on_a_cpu
@pytest.mark.parametrize("name", ["mixed", "dense_table", "old_config", "mlx_lm"])
def test_other_checkpoints(ran, name):
    check(ran, name)


@on_a_cpu
@pytest.mark.parametrize("name", OF_OTHER_TOOLS)
def test_awq_gptq_and_compressed_tensors_when_asked_for(ran, name):
    assert ("moe.experts" if "experts" in name else "moe.linear") in check(ran, name)["operators"]


@on_a_cpu
def test_quantising_at_load(ran):
    check(ran, "quantised_at_load", bits=4)
    check(ran, "with_options", bits=3, group_size=32, widths=dict(down_proj=8))


@on_a_cpu
def test_overrides_of_the_config_reach_the_router(ran, tmp_path):
    job, result = ran("overridden")
    edited = shutil.copytree(job["engine"]["model"], tmp_path / "edited")
    edit_config(edited, lambda settings: settings.update(OTHER_ROUTING))
    assert engines.errors(job | dict(engine=dict(model=edited)), result).max() < LIMITS[EXACT]
    assert engines.errors(job, result).max() > 10 * LIMITS[EXACT]


@on_a_cpu
def test_a_quantised_draft_model(ran):
    assert 3 in check(ran, "drafted")["query_tokens"]


@on_a_cpu
def test_a_backend_that_the_user_names_is_kept(ran):
    assert not {"attention.decode", "attention.append"} & set(check(ran, "named_backend")["operators"])


@on_a_cpu
def test_the_mla_backend_alone(ran):
    operators = check(ran, "unfused_latent")["operators"]
    assert {"mla.append", "mla.decode"} <= set(operators) and "mla.rope_append" not in operators


@on_a_cpu
@pytest.mark.parametrize(("name", "limit"), [("fp8", 0.1), ("fp8_ds_mla", 0.1), ("mxfp4", 0.3)])
def test_cache_formats(ran, name, limit):
    """The median, since the rounding may change a router's choice."""
    assert LIMITS["float16"] < engines.errors(*ran(name)).median() < limit


@on_a_cpu
def test_a_prompt_continues_from_a_cache_in_mxfp4(ran):
    whole, in_chunks = (torch.tensor(ran(name)[1]["scores"][2][0]) for name in ("mxfp4", "mxfp4_in_chunks"))
    assert (whole - in_chunks).norm() < 0.05 * (whole - whole.mean()).norm()


@on_a_cpu
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("requantised", "is already quantised, to 4 bits"),
        ("wrong_option", "bitz"),
        ("lost_bias", "q_a_proj.bias, and vLLM's model has no bias there"),
        ("other_rope", "rope_interleave is False"),
        ("mxfp4_without_mla", "fusewright_mxfp4 needs fusewright's MLA backend"),
        ("pooling", "accepted for --runner: generate"),
        ("other_format", "accepted for --load-format: auto"),
    ],
)
def test_what_cannot_be_served_is_refused(ran, name, message):
    assert message in ran(name)[1]["error"]


@on_a_cpu
def test_another_model_gets_nothing_of_ours_even_after_ours(ran):
    result = check(ran, "stock")
    assert result["classes"] == result["operators"] == []
