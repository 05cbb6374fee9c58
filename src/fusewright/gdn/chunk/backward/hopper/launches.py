"""The Hopper backward's launches and TMA descriptors. Importing this needs Triton."""

from torch import Tensor

from fusewright.gdn.chunk.api import ChunkBackward
from fusewright.gdn.chunk.backward.hopper.config import Config
from fusewright.gdn.chunk.backward.hopper.prepare import gdn_backward_prepare
from fusewright.gdn.chunk.backward.hopper.qk import gdn_backward_qk
from fusewright.gdn.chunk.backward.hopper.scan import gdn_backward_scans
from fusewright.gdn.chunk.backward.steps import CHUNK, TILE, Steps
from fusewright.runtime.plan import Plan, Tma

DIM = 128
VECTOR_BOX = 256  # the longest that TMA takes


def _tokens(plan: Plan, tensor: Tensor, tokens: int, columns: int = DIM) -> Tma:
    return plan.tma(tensor.transpose(0, 1), (1, tokens, columns))


def _vectors(plan: Plan, tensor: Tensor) -> Tma:
    return plan.tma(tensor.view(-1), (VECTOR_BOX,), swizzle=0)


def _scans(plan: Plan, steps: Steps, config: Config) -> None:
    rows = 64  # of a state, in one consumer
    steps.launch(
        gdn_backward_scans,
        (steps.sequences * steps.spec.heads * DIM // config.scan_rows, 2),
        maxnreg=168 if config.scan_rows == DIM else 144,
        q_desc=_tokens(plan, steps.q, CHUNK),
        k_desc=_tokens(plan, steps.k, CHUNK),
        v_desc=_tokens(plan, steps.v, CHUNK, rows),
        d_out_desc=_tokens(plan, steps.d_out, CHUNK, rows),
        inverse_desc=plan.tma(steps.inverses, (1, CHUNK, CHUNK)),
        scores_desc=plan.tma(steps.scores, (1, CHUNK, CHUNK)),
        factors_desc=_vectors(plan, steps.factors),
        errors_desc=_tokens(plan, steps.errors, CHUNK, rows),
        dv_desc=_tokens(plan, steps.dv, CHUNK, rows),
        states_desc=plan.tma(steps.states, (1, rows, DIM)),
        d_states_desc=plan.tma(steps.d_states, (1, rows, DIM)),
        errors=steps.errors,
        dv=steps.dv,
        **steps.scan_ends(),
        PARTS=config.scan_rows // rows,
        STAGES=config.stages,
        REVERSE_STAGES=config.reverse_stages,
    )


def _qk(plan: Plan, steps: Steps) -> None:
    tensors = {"q": steps.q, "k": steps.k, "errors": steps.errors, "dv": steps.dv, "d_out": steps.d_out}
    items = steps.slots * steps.spec.key_heads
    steps.launch(
        gdn_backward_qk,
        (min(items, plan.target.num_sms),),
        maxnreg=168,
        **{f"{name}_desc": _tokens(plan, tensor, TILE) for name, tensor in tensors.items()},
        states_desc=plan.tma(steps.states, (1, DIM, DIM)),
        d_states_desc=plan.tma(steps.d_states, (1, DIM, DIM)),
        levels_desc=plan.tma(steps.levels.view(-1), (TILE,), swizzle=0),
        dq=steps.dq,
        dk=steps.dk,
        dots=steps.dots,
        last_levels=steps.last_levels,
        table=steps.table,
        items=items,
    )


def build(plan: Plan, call: ChunkBackward, config: Config) -> None:
    steps = Steps(plan, call)
    steps.prepare(
        gdn_backward_prepare,
        steps.spec.key_heads,
        maxnreg=168,  # three blocks to an SM
        q_desc=_tokens(plan, steps.q, CHUNK),
        k_desc=_tokens(plan, steps.k, CHUNK),
        inverse_desc=plan.tma(steps.inverses, (1, CHUNK, CHUNK)),
        scores_desc=plan.tma(steps.scores, (1, CHUNK, CHUNK)),
    )
    _scans(plan, steps, config)
    _qk(plan, steps)
    steps.finish()
