"""Each stated limit: input at it is taken, and input past it refused from its shape alone. No tensor holds memory."""

from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fusewright import attention, mla, moe, trimul
from fusewright.moe import layout
from fusewright.trimul.weights import shapes

DOCS = Path(__file__).parents[2] / "docs"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def decode(latent=64, rope=0, tokens=4, heads=1, **options):
    cache, q = (
        mla.LatentCache(empty(1, tokens, latent + rope), "native", None, latent),
        empty(1, 1, heads, latent + rope),
    )
    return mla.decode(q, cache, empty(1, dtype=torch.int32), sm_scale=1.0, **options)


def experts(count=2, tokens=1, top_k=1):
    table = moe.PackedWeight(*layout.allocate(count, 128, 128, 4, 64, torch.bfloat16, "cpu"), (count, 128, 128))
    ids = empty(tokens, top_k, dtype=torch.int32)
    return moe.experts(empty(tokens, 128), table, table, table, ids, empty(tokens, top_k))


def attend(queries=1, keys=1, dim=64, value_dim=64):
    return attention.attention(empty(1, queries, 1, dim), empty(1, keys, 1, dim), empty(1, keys, 1, value_dim))


def mask(queries=1, keys=1):
    indices = empty(1, 1, keys, 2, dtype=torch.int32)
    return attention.IntervalMask.from_flashmask(indices, causal=False, seqlen_q=queries).bounds


def update(dim=32, hidden=32):
    weights = trimul.Weights._make(empty(*shape) for shape in shapes(dim, hidden, "output"))
    return trimul.triangle_multiplication(empty(1, 2, 2, dim), weights, None)


# The page, how it writes the limit, the limit, the step to the next size, and a call at a size.
LIMITS = {
    "latent": ("mla", "1,024 + 256", 1024, 1, lambda size: decode(latent=size)),
    "rope": ("mla", "1,024 + 256", 256, 1, lambda size: decode(rope=size)),
    "cached tokens": ("mla", "2^30 tokens", 2**30, 1, lambda size: decode(tokens=size)),
    "query rows": ("mla", "2^30 query tokens times heads", 2**30, 1, lambda size: decode(heads=size)),
    "splits": ("mla", "`num_splits` up to 256", 256, 1, lambda size: decode(num_splits=size)),
    "experts": ("moe", "2,048", 2048, 1, lambda size: experts(count=size)),
    "top-k": ("moe", "1,024", 1024, 1, lambda size: experts(top_k=size)),
    "routes": ("moe", "2^28", 2**28, 1, lambda size: experts(tokens=size)),
    "routed experts": ("moe", "1,024", 1024, 1, lambda size: moe.route(empty(1, size), 1)[0]),
    "head dim": ("attention", "up to 256", 256, 8, lambda size: attend(dim=size)),
    "value dim": ("attention", "up to 256", 256, 8, lambda size: attend(value_dim=size)),
    "queries": ("attention", "2^30", 2**30, 1, lambda size: attend(queries=size)),
    "keys": ("attention", "2^30", 2**30, 1, lambda size: attend(keys=size)),
    "masked queries": ("attention", "4,194,176", 4_194_176, 1, lambda size: mask(queries=size)),
    "masked keys": ("attention", "4,194,176", 4_194_176, 1, lambda size: mask(keys=size)),
    "channels": ("trimul", "768", 768, 32, lambda size: update(dim=size)),
    "hidden channels": ("trimul", "384", 384, 32, lambda size: update(hidden=size)),
}


@pytest.mark.parametrize("page, stated, most, step, call", LIMITS.values(), ids=LIMITS)
def test_a_limit_is_stated_and_enforced(page, stated, most, step, call):
    assert stated in (DOCS / f"{page}.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    with FakeTensorMode():
        assert call(most).numel() > 0
        with pytest.raises(ValueError, match=rf"{most + step}\b.*accepted.*\b{most}\b"):
            call(most + step)
