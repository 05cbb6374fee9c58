"""Two ranks in each kind of parallelism, against `models.load` on one."""

import pytest
from in_vllm import engines
from in_vllm.engines import job, write_quantised

pytestmark = pytest.mark.skipif(engines.ON_GPU, reason="its ranks are processes on a CPU")

TENSOR, PIPELINE = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2)
EXPERT = TENSOR | dict(enable_expert_parallel=True)
# The model, how it is quantised, its changes, and the engine's options.
CASES = dict(
    # Halves of o_proj and of the shared expert cut a group. The experts have three groups, and the KV head is shared.
    tensor_cuts_groups=(
        "glm4_moe", dict(group_size=128, widths=dict(k_proj=3, down_proj=5)),
        dict(num_attention_heads=2, head_dim=64, num_key_value_heads=1, moe_intermediate_size=384), TENSOR,
    ),
    tensor_with_a_spare_rank=("gpt_oss", {}, dict(num_key_value_heads=2), TENSOR),  # one group, and biases
    tensor_latent=("deepseek_v3", {}, {}, TENSOR),
    tensor_tied_head=("granitemoe", {}, dict(tie_word_embeddings=True), TENSOR),
    expert=("qwen3_moe", {}, {}, EXPERT),
    expert_with_biases=("gpt_oss", {}, dict(num_key_value_heads=2), EXPERT),
    pipeline_tied_head=("qwen3", {}, dict(tie_word_embeddings=True), PIPELINE),
    pipeline_latent=("deepseek_v2", {}, {}, PIPELINE),
)  # fmt: skip


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("ranks"), {}
    for name, (model_type, quantising, changes, options) in CASES.items():
        dtype = "float16" if engines.is_latent(model_type) else "float32"
        jobs[name] = job(write_quantised(root / name, model_type, quantising, **changes), dtype, **options)
    return jobs, engines.run(root, jobs)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_logits_of_one(ran, name):
    job, result = (each[name] for each in ran)
    assert engines.errors(job, result).max() < engines.LIMITS[job["engine"]["dtype"]]
    assert {"grouped.Impl", "latent.Impl"} & set(result["classes"])
