import importlib.machinery
import pickle
import sys
import types

import pytest
import torch

from fusewright.harness import checking
from fusewright.harness.benchmarking import Bench
from fusewright.harness.cases import BenchCase
from fusewright.harness.families import FAMILIES, rope
from fusewright.harness.families.mla import decode_checks
from fusewright.harness.families.mla.decode_benchmarks import Decode
from fusewright.harness.inputs import BulkInputs, Inputs
from fusewright.mla.decode.reference import attend
from fusewright.runtime.target import GFX942, SM_80, SM_90, has_triton

CPU = torch.device("cpu")
CHECKS = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_cases_have_distinct_names_and_pickle(family):
    for cases in (
        [*family.checks, *family.configs(SM_90), *family.drawn(SM_90, 0)],
        family.benchmarks,
        family.small_benchmarks,
    ):
        assert len({case.name for case in pickle.loads(pickle.dumps(cases))}) == len(cases) > 0
    assert {name for pair in family.ratios.values() for name in pair} <= {case.name for case in family.benchmarks}


@pytest.mark.parametrize("name", CHECKS)
def test_the_reference_backend_passes_every_check(device, name):
    assert checking.check(CHECKS[name], "reference", device).verdict.problem is None


def test_decode_configs_cover_every_storage_width_and_row_count():
    for target, addressings in (SM_90, 4), (SM_80, 4), (GFX942, 1):
        decodes = [case.build for case in decode_checks.configs(target)]
        assert len({(d.storage, d.latent_dim, d.rope_dim, d.heads * d.tokens) for d in decodes}) == 5 * 4 * 3
        assert len(decodes) == 60 * addressings


@pytest.mark.parametrize("storage, row_bytes", [("bf16", 1152), ("fp8", 576), ("fp8_block", 656), ("mxfp4", 306)])
def test_rotated_copies_are_distinct_and_fill_the_cold_size(storage, row_bytes):
    inputs = BulkInputs(CPU)
    inputs.cold_bytes = 400_000
    workload = Decode(storage, "paged", (64, 64))(inputs)
    assert workload.nbytes == 128 * row_bytes
    assert len(workload.ours.calls) * workload.nbytes > inputs.cold_bytes
    assert len({call().float().sum().item() for call in workload.ours.calls}) == len(workload.ours.calls)


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_the_strided_copy_moves_the_elements_of_mla_rope_phi(device):
    operation = rope._mla_rope_phi(rope._tokens(Inputs(device), 7, 32))
    assert checking.attempt(operation.as_copy().trial())[1].problem is None


class PlainWrapper:
    """Follows the documented meaning of the arguments of FlashInfer's wrapper."""

    def __init__(self, workspace, backend):
        pass

    def plan(self, **plan):
        self.__dict__.update(plan)

    def run(self, q_nope, q_pe, ckv, kpe, out, ckv_scale=1.0, kpe_scale=1.0):
        assert (q_nope.dtype, ckv.dtype) == (self.q_data_type, self.kv_data_type)
        assert q_pe.shape[1:] == (self.num_heads, self.head_dim_kpe)
        assert ckv.shape[1:] == (self.page_size, self.head_dim_ckv)
        q, rows = torch.cat([q_nope, q_pe], -1), torch.cat([ckv.float() * ckv_scale, kpe.float() * kpe_scale], -1)
        for request, length in enumerate(self.kv_len_arr):
            keys = rows[self.kv_indices[slice(*self.kv_indptr[request : request + 2])]].flatten(0, 1)[:length]
            tokens = slice(*self.qo_indptr[request : request + 2])
            out[tokens] = attend(q[tokens].float(), keys, self.head_dim_ckv, self.sm_scale, self.causal)[0]
        return out


@pytest.mark.parametrize("storage", ["fp8", "mxfp4"])
@pytest.mark.parametrize("addressing", ["paged", "ragged"])
def test_the_peer_is_given_the_same_problem(monkeypatch, storage, addressing):
    package = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("flashinfer", None))
    monkeypatch.setitem(sys.modules, "flashinfer", package)
    monkeypatch.setitem(
        sys.modules, "flashinfer.mla", types.SimpleNamespace(BatchMLAPagedAttentionWrapper=PlainWrapper)
    )
    case = BenchCase("case", Decode(storage, addressing, (70, 200, 64), heads=4, tokens=2))
    measured = Bench(BulkInputs(CPU)).measure("mla", case)
    assert measured.ours.problem is None
    expected = ["FlashInfer bf16", "FlashInfer fp8"] if storage == "fp8" else ["FlashInfer bf16"]
    assert {name: peer.problem for name, peer in measured.peers.items()} == dict.fromkeys(expected)
