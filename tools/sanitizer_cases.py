"""Small calls that together reach every kernel of every GPU backend, for `sanitize.py`."""

from dataclasses import replace

import torch

from fusewright.harness.checking import kernel_backends
from fusewright.harness.families import FAMILIES
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.harness.families.moe.checks import named
from fusewright.harness.families.moe.trials import Format, Layer, Product
from fusewright.harness.families.trimul.checks import Update
from fusewright.runtime.target import SM_90

PACKAGES = "attention", "device", "formats", "gdn", "mla", "moe", "norm", "pairformer", "rope", "trimul"

_CHECKS = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}
_LISTED = (
    "mla/decode/bf16/paged", "mla/decode/bf16/128-heads", "mla/decode/bf16/left-padded", "mla/decode/bf16/ragged",
    "mla/decode/fp16/indexed", "mla/decode/fp8/paged", "mla/decode/fp8_block/paged", "mla/decode/mxfp4/paged",
    "mla/append/fp8_block", "mla/append/mxfp4", "mla/gather/fp8", "mla/gather/mxfp4", "mla/rope_append/bf16",
    "mla/merge/bf16", "moe/linear/5-bit/ragged", "moe/indexed_linear/mxfp4/mapped", "moe/experts/4-bit/1-token",
    "moe/experts/4-bit/gradient", "moe/experts/mxfp4/gpt-oss", "moe/route/deepseek-v3", "moe/embedding/6-bit",
    "rope/gradient/halves", "rope/ixformer/mla_rope", "rope/ixformer/minicpm3_fused_copy_kv",
    "attention/random/grouped", "attention/random/192+128", "trimul/update/bf16", "trimul/update/fp32-hidden-gate",
    "attention/unmasked/256", "attention/decode/paged", "attention/decode/fp8", "attention/decode/speculative",
    "attention/decode/paged-ring", "attention/append/norm-and-rope", "attention/append/partial-fp8",
    "mla/absorb/gemv", "mla/absorb/gemm", "rope/add_rms/bf16", "rope/add_rms_linear/bf16",
    *(name for name in _CHECKS if name.startswith(("gdn/", "pairformer/"))),
)  # fmt: skip
_ATTENTION = Attention("random", 200, 300)
_CASES = {
    **{name: _CHECKS[name] for name in _LISTED},
    "mla/decode/m64-small-pages": Decode("bf16", "paged", heads=40, lengths=(70, 3), page_size=16).case(""),
    "moe/indexed_linear/large-m": named("indexed_linear", Product(Format(3), 2100, 20, rows=72, columns=192)),
    "moe/experts/large-m": named("experts", Layer(tokens=330, top_k=4, experts=64, hidden=128, inner=320)),
    "moe/experts/down-reduce": named("experts", Layer(tokens=2, top_k=7, experts=64, hidden=1088, inner=128)),
    "moe/experts/down-long": named("experts", Layer(tokens=1, top_k=13, experts=16, hidden=128, inner=1024)),
    "moe/linear/unpacked": named("linear", Product(tokens=4100, rows=64, columns=128)),
    "gdn/chunk/segments": Chunk(8192).case(""),
    "attention/more-blocks-than-sms": Attention(None, 3, 5, batch=SM_90.num_sms + 1, training=False).case(""),
    "attention/recomputed": _ATTENTION.case(""),
    "attention/stored": replace(_ATTENTION, mask=None, causal=True).case(""),
    "trimul/tickets": Update(length=460, training=False).case(""),
    "trimul/streamed-weights": Update(384, 128, 9, dtype=torch.float32, gating="hidden", training=False).case(""),
}


# By the case's name and a backend.
RUNS = {(name, backend): case.build for name, case in _CASES.items() for backend in kernel_backends(case, SM_90)}
# Triangle attention's Hopper kernels run only when they are forced.
RUNS["pairformer/attention/starting", "hopper"] = _CHECKS["pairformer/attention/starting"].build
