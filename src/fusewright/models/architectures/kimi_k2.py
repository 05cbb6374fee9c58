"""Kimi-K2: DeepSeek-V3 under another name, with one group of experts."""

from fusewright.models.architectures import deepseek_v3
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY_YARN

OPTIONS = dict(
    n_group=1, topk_group=1, n_shared_experts=1, routed_scaling_factor=2.827, num_nextn_predict_layers=0,
    rope_scaling=TINY_YARN | dict(beta_fast=1.0, mscale=1.0, mscale_all_dim=1.0), rope_interleave=True,
)  # fmt: skip

ARCHITECTURE = Architecture(
    "Kimi-K2",
    tiny=deepseek_v3.ARCHITECTURE.tiny | OPTIONS,
    read=lambda settings: settings | dict(model_type="deepseek_v3"),
    runs_as=("deepseek_v3",),
)
