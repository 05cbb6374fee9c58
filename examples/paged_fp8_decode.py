"""One decode step for two requests, from a paged FP8 cache."""

import torch

from fusewright import mla

device = "cuda" if torch.cuda.is_available() else "cpu"
kv = torch.randn(8, 64, 576, device=device)  # 8 pages of 64 tokens; a token has 512 latent and 64 RoPE columns
cache = mla.LatentCache.quantize(kv, "fp8")
q = torch.randn(2, 1, 16, 576, dtype=torch.bfloat16, device=device)  # requests, new tokens, heads, columns
page_table = torch.tensor([[5, 0, 3, 6], [7, 2, 0, 0]], device=device)
lengths = torch.tensor([250, 70], device=device)
out = mla.decode(q, cache, lengths, sm_scale=192**-0.5, page_table=page_table)
print(out.shape)  # [2, 1, 16, 512]
