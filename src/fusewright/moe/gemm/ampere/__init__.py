"""The GEMM kernels for the other NVIDIA GPUs from sm_80 on, in Gluon."""

from fusewright.moe.gemm import nvidia
from fusewright.moe.gemm.ampere.config import choose
from fusewright.moe.gemm.api import Call
from fusewright.moe.gemm.nvidia import training_config, unsupported
from fusewright.moe.gemm.nvidia.config import Config
from fusewright.runtime import backends
from fusewright.runtime.plan import Plan

__all__ = ["build", "choose", "unsupported"]


def build(plan: Plan, call: Call, config: Config) -> None:
    if config.tilings[0].kernel in training_config.KERNELS:
        return backends.load(nvidia.__name__, "training_launches").build(plan, call, config, has_wgmma=False)
    large_m = backends.load(__name__, "gemm_multistage").gemm_multistage
    backends.load(nvidia.__name__, "launches").build(plan, call, config, large_m)
