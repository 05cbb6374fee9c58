"""Binds a call's shapes and config to its kernels. Importing this needs Triton."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.attention import call, config, portable
from fusewright.attention.call import Inputs, Options, Results
from fusewright.attention.entry import NO_MAPS, Sizes, Spec, Strides, Tensors
from fusewright.attention.portable import backward, forward
from fusewright.runtime.launch import Launch

PORTABLE_BODIES = {
    "forward": forward.attention_forward_portable,
    "dkv": backward.attention_dkv_portable,
    "dq": backward.attention_dq_portable,
}


def _in_place(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, if its rows are contiguous, distinct and start at multiples of 16 bytes. Otherwise a copy."""
    steps = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
    if tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in steps):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _byte_strides(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    return tuple(2 * stride if size > 1 else 0 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False))


def _sizes(shape: config.Shape, inputs: Inputs, options: Options) -> Sizes:
    mask_batch, mask_heads = (1, 1) if inputs.bounds is None else inputs.bounds.shape[:2]
    return Sizes(
        batch=shape.batch,
        heads=shape.heads,
        group=shape.heads // shape.kv_heads,
        queries=shape.queries,
        keys=shape.keys,
        diagonal=shape.keys - shape.queries if options.causal else shape.keys,
        masked=int(inputs.bounds is not None),
        mask_batch_step=mask_heads if mask_batch > 1 else 0,
        mask_group=shape.heads // mask_heads,
        with_sinks=int(inputs.sinks is not None),
        section=1,
        sm_scale=options.sm_scale,
        cap_scale=options.sm_scale / (options.soft_cap or 1),
        scale_log2=(options.soft_cap or options.sm_scale) * math.log2(math.e),
    )


class Launcher:
    """Runs the kernels on any inputs with the shapes, strides and alignments of those that it was made for."""

    def __init__(self, inputs: Inputs, options: Options, chosen: config.Config, hopper: bool) -> None:
        self._shape, self._chosen, self._device = call.shape_of(inputs, options), chosen, inputs.q.device
        self._sizes = _sizes(self._shape, inputs, options)
        self._padded_rows = self._shape.batch, self._shape.heads, config.blocks(self._shape.queries) * config.TILE
        self._passes = [(self._hopper_pass if hopper else self._portable_pass)(each) for each in chosen.passes]
        self._delta = self._over_rows(backward.attention_delta, config.DELTA_ROWS)
        self._finish = None
        if chosen.passes[0].tiling.kernel == "fused":
            from fusewright.attention.hopper import sums

            self._finish = self._over_rows(sums.attention_finish_dq, sums.PIECE.value)

    def _launch(self, entry: Any, body: Any, chosen: config.Pass, **compiler: int) -> Launch:
        shape, tiling = self._shape, chosen.tiling
        spec = Spec(
            shape.dim, shape.value_dim, self._chosen.width, self._chosen.value_width, shape.capped, tiling.keeps_keys,
            tiling.kernel, tiling.rows, tiling.keys, tiling.stages, tiling.second_stages, tiling.kept_stages,
            tiling.registers, tiling.late_wait,
        )  # fmt: skip
        arguments = *self._sizes._replace(section=chosen.section), spec.wrapped(), body
        return Launch(entry, self._device, (chosen.programs,), *arguments, num_warps=tiling.warps, **compiler)

    def _portable(self, body: Any, chosen: config.Pass) -> Callable[[Tensors], None]:
        launch = self._launch(portable.entry, body, chosen, num_stages=chosen.tiling.stages)
        return lambda tensors: launch(tensors, Strides._make(map(_byte_strides, tensors[:4])), *NO_MAPS)

    def _portable_pass(self, chosen: config.Pass) -> Callable[[Tensors], None]:
        return self._portable(PORTABLE_BODIES[chosen.tiling.kernel], chosen)

    def _over_rows(self, body: Any, rows: int) -> Callable[[Tensors], None]:
        tiling = config.Tiling("rows", rows, config.TILE, stages=1)
        return self._portable(body, config.Pass(tiling, math.prod(self._padded_rows) // rows, section=1))

    def _hopper_pass(self, chosen: config.Pass) -> Callable[[Tensors], None]:
        from fusewright.attention import hopper
        from fusewright.attention.hopper.maps import describer

        multiplier, loader = chosen.tiling.registers
        body, describe = hopper.BODIES[chosen.tiling.kernel], describer(self._chosen, chosen.tiling)
        launch = self._launch(hopper.entry, body, chosen, maxnreg=(2 * multiplier + loader) // 3)

        def run(tensors: Tensors) -> None:
            counter = torch.zeros(1, dtype=torch.int32, device=self._device)
            launch(tensors._replace(counter=counter), Strides(), *describe(tensors))

        return run

    def _run_passes(self, inputs: Inputs, tensors: Tensors) -> None:
        for chosen, run in zip(self._chosen.passes, self._passes, strict=True):
            lists = inputs.by_key if chosen.tiling.keeps_keys else inputs.by_query
            run(tensors._replace(bounds=self._dense(inputs.bounds, torch.int32), lists=self._dense(lists, torch.int16)))

    def _dense(self, tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Something empty stands for an absent tensor, so that one compiled kernel serves both cases."""
        return torch.empty(0, dtype=dtype, device=self._device) if tensor is None else tensor.to(dtype).contiguous()

    def forward(self, inputs: Inputs, options: Options) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = call.empty_results(inputs)
        q, k, v = map(_in_place, (inputs.q, inputs.k, inputs.v))
        self._run_passes(inputs, Tensors(q, k, v, out=out, lse=lse, sinks=self._dense(inputs.sinks, torch.float32)))
        return out, lse

    def backward(self, inputs: Inputs, results: Results, options: Options) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The gradients of q, k and v, and delta."""
        dq, dk, dv = gradients = call.empty_gradients(inputs)
        q, k, v, d_out = map(_in_place, (inputs.q, inputs.k, inputs.v, results.d_out))
        lse_log2, delta = results.lse.new_empty((2, *self._padded_rows))
        dq_sums = results.lse.new_empty((*self._padded_rows, self._chosen.width)) if self._finish else None
        common = Tensors(d_out=d_out, lse_log2=lse_log2, delta=delta, dq_sums=dq_sums)
        d_lse = None if results.d_lse is None else results.d_lse.contiguous()
        self._delta(common._replace(out=results.out.contiguous(), lse=results.lse.contiguous(), d_lse=d_lse))
        self._run_passes(inputs, common._replace(q=q, k=k, v=v, dq=dq, dk=dk, dv=dv))
        if self._finish:
            self._finish(Tensors(dq=dq, dq_sums=dq_sums))
        return gradients, delta
