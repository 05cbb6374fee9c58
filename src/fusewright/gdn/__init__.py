"""The gated delta net: the linear attention of Qwen3-Next and Qwen3.5."""

from fusewright.gdn.chunk.api import chunk
from fusewright.gdn.conv.api import conv
from fusewright.gdn.norm.api import gated_norm
from fusewright.gdn.recurrent.api import recurrent
from fusewright.gdn.step.api import step

__all__ = ["chunk", "conv", "gated_norm", "recurrent", "step"]
