"""A decode step of transformers' DeepSeek-V2 attention layer, through absorbed weights.

The layer expands every cached latent into a key and a value for each head. Both expansions are linear, so the key's
can be applied to the query instead, and the value's to the output. Attention then reads the latents themselves.
"""

import torch
from transformers import DeepseekV2Config
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RotaryEmbedding

from fusewright import mla, rope

BATCH, LENGTH, PAGE_SIZE = 2, 100, 64
HIDDEN, HEADS, LATENT, ROPE, HEAD_DIM = 1024, 16, 512, 64, 128

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = DeepseekV2Config(
    hidden_size=HIDDEN,
    num_attention_heads=HEADS,
    num_key_value_heads=HEADS,
    q_lora_rank=None,
    kv_lora_rank=LATENT,
    qk_rope_head_dim=ROPE,
    qk_nope_head_dim=HEAD_DIM,
    v_head_dim=HEAD_DIM,
    attn_implementation="sdpa",
)
layer = DeepseekV2Attention(config, layer_idx=0).requires_grad_(False).to(device, torch.bfloat16).eval()
layer.kv_a_layernorm.weight.uniform_(0.5, 1.5)
layer.q_proj.weight.mul_(3)  # random weights alone would spread attention almost evenly
hidden = torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16, device=device)

positions = torch.arange(LENGTH, device=device).repeat(BATCH, 1)
cos_sin = rope.table(LENGTH, ROPE, base=config.rope_parameters["rope_theta"], device=device)
pages = BATCH * -(-LENGTH // PAGE_SIZE)
cache = mla.LatentCache.empty((pages, PAGE_SIZE, LATENT + ROPE), "native", device=device)
page_table = torch.randperm(pages, device=device).view(BATCH, -1)
key_weight, value_weight = layer.kv_b_proj.weight.view(HEADS, 2 * HEAD_DIM, LATENT).split(HEAD_DIM, dim=1)


def append(hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Caches the tokens hidden [BATCH, S, HIDDEN], and returns their absorbed queries [BATCH, S, HEADS, 576]."""
    q_plain, q_rope = layer.q_proj(hidden).view(-1, HEADS, HEAD_DIM + ROPE).split([HEAD_DIM, ROPE], dim=-1)
    q = torch.cat((torch.einsum("thd,hdl->thl", q_plain, key_weight), q_rope), dim=-1)
    latent, key = layer.kv_a_proj_with_mqa(hidden).flatten(0, 1).split([LATENT, ROPE], dim=-1)
    slots = page_table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    norm = layer.kv_a_layernorm
    mla.rope_append(
        cache, q[..., LATENT:], latent, key, slots.flatten(), positions.flatten(), cos_sin,
        style="interleaved", norm_weight=norm.weight, eps=norm.variance_epsilon,
    )  # fmt: skip
    return q.unflatten(0, positions.shape)


def decode_step(hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    q = append(hidden, positions)
    latents = mla.decode(q, cache, positions[:, -1] + 1, sm_scale=layer.scaling, page_table=page_table)
    return layer.o_proj(torch.einsum("bshl,hdl->bshd", latents, value_weight).flatten(2))


append(hidden[:, :-1], positions[:, :-1])  # the prompt
out = decode_step(hidden[:, -1:], positions[:, -1:])

angles = DeepseekV2RotaryEmbedding(config).to(device)(hidden, positions)
expected = layer.float()(hidden.float(), position_embeddings=angles)[0][:, -1:]
error = ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
print(f"Relative error against the layer in fp32: {error:.1e}")
assert error < 1e-2
