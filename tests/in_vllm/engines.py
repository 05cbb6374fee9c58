"""Running jobs in vLLM's real engine, on the GPU if there is one, and judging them by `models.load`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from support.checkpoints import VOCABULARY, tiny_settings, write_tiny

from fusewright import models

HERE = Path(__file__).parent
ON_GPU = torch.cuda.is_available()
# The longest takes several steps, beside the others' decoding, and ends on its second page.
PROMPTS = [[(7 * place + length) % VOCABULARY for place in range(length)] for length in (5, 1, 70)]
TOKENS = 4
LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128)  # vLLM takes few others
AS_PUBLISHED = dict(  # vLLM's models know no other values
    glm4_moe_lite=dict(attention_bias=False), minicpm3=dict(attention_bias=False), gpt_oss=dict(rms_norm_eps=1e-5),
    qwen3_5=dict(attention_bias=False), qwen3_5_text=dict(attention_bias=False),
)  # fmt: skip
LIMITS = dict(float32=2e-4, float16=1e-2)  # vLLM's MiniCPM3 has another eps in two norms, which costs 1e-4
ENGINE = dict(
    max_model_len=128, max_num_seqs=4, max_num_batched_tokens=32, kv_cache_memory_bytes=2**24, max_logprobs=-1,
    gpu_memory_utilization=0.02,
)  # fmt: skip
if not ON_GPU:
    ENGINE |= dict(
        enforce_eager=True, compilation_config=dict(custom_ops=["none"]), block_size=32,
        kernel_config=dict(ir_op_priority=dict(rms_norm=["native"], fused_add_rms_norm=["native"]),
                           enable_jit_warmup=False),
    )  # fmt: skip


def environment(folder):
    """Offline, on loopback, with no telemetry, and with nothing written outside `folder`."""
    variables = os.environ | dict(
        VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
        VLLM_CONFIG_ROOT=str(folder), VLLM_CACHE_ROOT=str(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # to send `describe` to the workers
    )  # fmt: skip
    if ON_GPU:
        return variables
    path = os.pathsep.join(filter(None, [str(HERE / "cpu_platform"), variables.get("PYTHONPATH")]))
    return variables | dict(
        PYTHONPATH=path, TORCHDYNAMO_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind", CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1", FUSEWRIGHT_BACKEND="reference",  # the interpreter is for vLLM's kernels; ours have tests
    )  # fmt: skip


def is_latent(model_type):
    """Whether vLLM runs it with an MLA backend. It expands MiniCPM3's latents instead."""
    return "kv_lora_rank" in tiny_settings(model_type) and model_type != "minicpm3"


def write_quantised(folder, model_type, quantising=None, **changes):
    changes = (LATENT if is_latent(model_type) else {}) | AS_PUBLISHED.get(model_type, {}) | changes
    write_tiny(folder / "dense", model_type, **changes)
    return models.quantize(folder / "dense", folder / "mlx", device="cpu", progress=False, **quantising or {})


def job(checkpoint, dtype, prompts=PROMPTS, **engine):
    return dict(engine=ENGINE | dict(model=str(checkpoint), dtype=dtype) | engine, prompts=prompts, tokens=TOKENS)


def run(folder, jobs):
    """The result of each job, by its name."""
    (file := folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, HERE / "engines_main.py", file]
    with (folder / "log").open("w") as log:
        done = subprocess.run(command, env=environment(folder), stdout=log, stderr=log, timeout=600)
    assert done.returncode == 0, (folder / "log").read_text()[-5000:]
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in jobs}


def errors(job, result, **loading):
    """For each generated token, the relative error of its logits against those of `models.load` in fp32."""
    assert "error" not in result, result["error"]
    model = models.load(job["engine"]["model"], dtype=torch.float32, device="cpu", progress=False, **loading)
    found = []
    for prompt, tokens, scores in zip(job["prompts"], result["tokens"], result["scores"], strict=True):
        assert len(tokens) == job["tokens"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected, got = (each - each.mean(1, keepdim=True) for each in (logits, torch.tensor(scores)))
        found.append((got - expected).norm(dim=1) / expected.norm(dim=1))
    return torch.cat(found)
