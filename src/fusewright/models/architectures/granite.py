"""Granite: Llama with multipliers on the embedding, the scores, each residual update and the logits."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY

MULTIPLIERS = dict(logits_scaling=6.0, attention_multiplier=0.1, embedding_multiplier=12.0, residual_multiplier=0.6)


def assemble(model: Any, ffn: str = "mlp") -> layers.Decoder:
    return llama.assemble(
        model,
        ffn=ffn,
        residual_scale="residual_multiplier",
        embedding_scale=model.model.embedding_multiplier,
        logit_scale=1 / model.config.logits_scaling,
    )


ARCHITECTURE = Architecture(
    "Granite 3", tiny=TINY | MULTIPLIERS | dict(attention_bias=True, mlp_bias=True), assemble=assemble
)
