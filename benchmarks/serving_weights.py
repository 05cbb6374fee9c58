"""Random weights for `serving.py`, as vLLM's load format "dummy". vLLM's workers import this.

vLLM's own dummy weights send every token to the same few experts. These spread tokens evenly, for both contenders.
"""

import collections
import functools
import types

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.skeleton import Skeleton
from fusewright.models.checkpoints.widths import Widths
from fusewright.vllm import loader
from fusewright.vllm.source import Source

EMBEDDING_DEVIATION, DEVIATION = 1.15, 0.02  # embeddings outweigh what the layers add, so tokens stay apart


def drawn(slot, packing, device):
    deviation = EMBEDDING_DEVIATION if "embed_tokens" in slot.name else DEVIATION
    if packing is None:
        dense = torch.ones(slot.shape, dtype=slot.dtype, device=device)
        return dense if dense.dim() == 1 else dense.normal_(std=deviation)
    *outer, columns = slot.shape
    words = torch.empty(*outer, columns * packing.bits // 32, dtype=torch.int32, device=device).random_(-(2**31), 2**31)
    step = deviation * 12**0.5 / 2**packing.bits
    scales = torch.full((*outer, columns // packing.group_size), step, dtype=slot.dtype, device=device)
    return Packed(words, scales, scales * -(2**packing.bits - 1) / 2, packing)


class Ours(loader.Loader):
    def open(self, model_config, device):
        skeleton = Skeleton(model_config.hf_config, model_config.dtype)
        packings = Widths(4, 64, None).assign(skeleton)
        checkpoint = types.SimpleNamespace(
            architecture=skeleton.architecture, config=skeleton.config, sources=skeleton.slots,
            read=lambda slot: {slot.name: drawn(slot, packings.get(slot.name), device)},
        )  # fmt: skip
        return Source(checkpoint)


@register_model_loader("dummy")
class Loader(DummyModelLoader):
    def load_model(self, vllm_config, model_config, prefix=""):
        chosen = Ours(self.load_config) if model_config.quantization == "fusewright" else super()
        model = chosen.load_model(vllm_config, model_config, prefix)
        routers = [module.router for module in model.modules() if hasattr(module, "routed_experts")]
        for router in routers:
            router.select_experts = functools.partial(_keeping_ids, router.select_experts)
        return model

    @torch.no_grad()
    def load_weights(self, model, model_config):
        """For GPTQ."""
        for name, weight in model.named_parameters():
            if name.endswith("qweight"):
                weight.random_(-(2**31), 2**31)
            elif name.endswith("scales"):  # of random signs, since uniform codes less 8 have a mean of -0.5
                weight.bernoulli_().sub_(0.5).div_(128)
            elif not weight.is_floating_point():
                weight.zero_()
            elif "norm" in name:
                weight.fill_(1)
            elif weight.dim() > 1:
                weight.normal_(std=EMBEDDING_DEVIATION if "embed_tokens" in name else DEVIATION)


CAPTURED = collections.defaultdict(list)


def _keeping_ids(select, *arguments, **named):
    weights, ids = select(*arguments, **named)
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():  # a replay refills it, so this costs a step nothing
        CAPTURED[len(ids)].append(ids)
    return weights, ids


class Probe:
    """A worker extension."""

    def experts_read(self, batch, layers):
        """The mean number of distinct experts in a layer, in the last step of this size."""
        counts = [len(ids.unique()) for ids in CAPTURED[batch][-layers:]]
        return sum(counts) / max(len(counts), 1)

    def begin_profile(self):
        self.kernel_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_profile.start()

    def end_profile(self):
        """Each kernel's name, start and end in µs."""
        torch.cuda.synchronize()
        self.kernel_profile.stop()
        events = [each for each in self.kernel_profile.events() if each.device_type.name == "CUDA"]
        return sorted([each.time_range.start, each.time_range.end, each.name[:100]] for each in events)
