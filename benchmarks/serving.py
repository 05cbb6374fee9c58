"""Whole models in vLLM at 4 bits, with the plugin and with vLLM's own kernels: decode steps and a long prompt.

    python benchmarks/serving.py qwen3-30b fusewright --json ours.json
    python benchmarks/serving.py qwen3-30b marlin --json marlin.json

The weights are random, and nothing is downloaded. vLLM's are GPTQ, symmetric, in groups of 128, which is 4.13 bits
against our 4.5. Both run vLLM's usual engine, with its scheduler in another process, `torch.compile` and CUDA graphs.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

QWEN = dict(
    architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", vocab_size=151_936, hidden_size=2048,
    intermediate_size=6144, num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, head_dim=128,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    max_position_embeddings=40_960, rope_theta=1e6,
)  # fmt: skip
LITE = dict(
    architectures=["DeepseekV2ForCausalLM"], model_type="deepseek_v2", vocab_size=102_400, hidden_size=2048,
    intermediate_size=10_944, num_hidden_layers=27, num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None,
    kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, n_routed_experts=64,
    n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408, first_k_dense_replace=1, moe_layer_freq=1,
    n_group=1, topk_group=1, topk_method="greedy", scoring_func="softmax", norm_topk_prob=False,
    routed_scaling_factor=1.0, max_position_embeddings=163_840, rope_theta=1e4,
    rope_scaling=dict(type="yarn", factor=40.0, original_max_position_embeddings=4096, mscale=0.707,
                      mscale_all_dim=0.707, beta_fast=32, beta_slow=1),
)  # fmt: skip
# The config, the batch and context of each decode case, and the bytes of KV cache that the largest needs.
MODELS = {
    "qwen3-30b": (QWEN, [(1, 1024), (16, 1024), (64, 1024)], 7.3e9),
    "v2-lite": (LITE, [(1, 1024), (16, 4096)], 2.3e9),
}
PACKED = ["self_attn", "gate_proj", "up_proj", "experts"]  # groups of 128 do not divide V2-Lite's one dense down_proj
GPTQ = dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False)
# How the config says that the weights are stored, and the engine's options.
SETTINGS = {
    "fusewright": (dict(bits=4, group_size=64), {}),
    "marlin": (
        GPTQ | dict(lm_head=True, modules_in_block_to_quantize=[*PACKED, "lm_head"]),
        dict(kernel_config=dict(linear_backend="marlin")),
    ),
    "default": (GPTQ | dict(modules_in_block_to_quantize=PACKED), {}),
    "humming": (GPTQ | dict(modules_in_block_to_quantize=PACKED), dict(moe_backend="humming")),
}
PROMPT, SKIPPED_STEPS, STEPS = 8192, 4, 96


def start(model, setting, folder, **changes):
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")  # the faster, and the default after 0.26
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM

    (config, cases, cache_bytes), (stored, options) = MODELS[model], SETTINGS[setting]
    config = config | dict(dtype="bfloat16", tie_word_embeddings=False, quantization_config=stored)
    Path(folder, "config.json").write_text(json.dumps(config))
    batches = [batch for batch, _ in cases]
    engine = dict(
        load_format="dummy", skip_tokenizer_init=True, worker_extension_cls="serving_weights.Probe",
        max_model_len=PROMPT + 256, max_num_seqs=max(batches), max_num_batched_tokens=PROMPT,
        enable_prefix_caching=False, kv_cache_memory_bytes=int(cache_bytes), gpu_memory_utilization=0.05,
        compilation_config=dict(cudagraph_capture_sizes=batches),
    )  # fmt: skip
    return LLM(folder, **engine | options | changes)


def prompt(length):
    return dict(prompt_token_ids=[random.randrange(100, 100_000) for _ in range(length)])


def step_time(llm, batch, context, steps=STEPS):
    """The mean gap in ms between tokens as they reach the client, once every request is decoding."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, tag = llm.llm_engine, random.random()
    sampling = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True, detokenize=False)
    sampling.output_kind = RequestOutputKind.DELTA
    counts = {f"{tag}-{index}": 0 for index in range(batch)}
    ids = [engine.add_request(name, prompt(context), sampling.clone()) for name in counts]
    marks = []
    while len(marks) < 2 or marks[-1][0] - marks[0][0] < steps:
        for output in engine.step():
            counts[output.request_id] += len(output.outputs[0].token_ids)
        if (least := min(counts.values())) >= SKIPPED_STEPS:
            marks.append((least, time.perf_counter()))
    engine.abort_request(ids, internal=True)
    return 1e3 * (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def prefill_time(llm):
    from vllm import SamplingParams

    text, began = prompt(PROMPT), time.perf_counter()
    llm.generate(text, SamplingParams(temperature=0, max_tokens=1, detokenize=False), use_tqdm=False)
    return 1e3 * (time.perf_counter() - began)


def measure(llm, model, timing=contextlib.nullcontext):
    """Yields each case. `timing` is a context to hold while the clock runs."""
    config, cases, _ = MODELS[model]
    layers = config["num_hidden_layers"] - config.get("first_k_dense_replace", 0)
    for batch, _ in cases:
        step_time(llm, batch, 64, steps=4)
    prefill_time(llm)
    with timing():
        for batch, context in cases:
            ms = statistics.median(step_time(llm, batch, context) for _ in range(3 if batch == 1 else 1))
            read = llm.collective_rpc("experts_read", args=(batch, layers))[0]
            yield dict(name=f"{model}/step/{batch}", context=context, ms=round(ms, 3), experts_read=round(read, 1))
        yield dict(
            name=f"{model}/prefill/{PROMPT}", ms=round(statistics.median(prefill_time(llm) for _ in range(3)), 1)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("setting", choices=SETTINGS, help='"humming" needs the package humming-kernels')
    parser.add_argument("--json", type=Path, help="where to write the cases")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llm = start(arguments.model, arguments.setting, folder)
        text = json.dumps(list(measure(llm, arguments.model)), indent=1)
        llm.llm_engine.engine_core.shutdown()
    print(text)
    if arguments.json:
        arguments.json.write_text(text)


if __name__ == "__main__":
    main()
