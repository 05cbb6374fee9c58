"""The portable backward's launches. Importing this needs Triton."""

from fusewright.gdn.chunk.api import ChunkBackward
from fusewright.gdn.chunk.backward.portable.config import Config
from fusewright.gdn.chunk.backward.portable.prepare import gdn_backward_prepare
from fusewright.gdn.chunk.backward.portable.qk import gdn_backward_qk
from fusewright.gdn.chunk.backward.portable.scan import gdn_backward_scans
from fusewright.gdn.chunk.backward.steps import Steps, strided
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div


def build(plan: Plan, call: ChunkBackward, config: Config) -> None:
    steps = Steps(plan, call)
    q, k, v, d_out, errors, dv = map(strided, (steps.q, steps.k, steps.v, steps.d_out, steps.errors, steps.dv))
    steps.prepare(gdn_backward_prepare, steps.spec.heads, q=q, k=k, inverses=steps.inverses, scores=steps.scores)
    steps.launch(
        gdn_backward_scans,
        (steps.sequences * steps.spec.heads * ceil_div(steps.spec.value_dim, config.scan_rows), 2),
        num_warps=config.scan_warps,
        num_stages=config.scan_stages,
        q=q,
        k=k,
        v=v,
        d_out=d_out,
        inverses=steps.inverses,
        scores=steps.scores,
        factors=steps.factors,
        errors=errors,
        dv=dv,
        states=steps.states,
        d_states=steps.d_states,
        **steps.scan_ends(),
        ROWS=config.scan_rows,
    )
    steps.launch(
        gdn_backward_qk,
        (4 * steps.slots * steps.spec.key_heads,),
        num_stages=1,
        tensors=(q, k, errors, dv, d_out),
        states=steps.states,
        d_states=steps.d_states,
        levels=steps.levels,
        last_levels=steps.last_levels,
        dq=strided(steps.dq),
        dk=strided(steps.dk),
        dots=steps.dots,
        table=steps.table,
    )
    steps.finish()
