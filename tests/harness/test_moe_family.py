import importlib.machinery
import json
import sys
import types

import pytest
import torch

from fusewright import moe
from fusewright.harness.benchmarking import Bench
from fusewright.harness.cases import BenchCase
from fusewright.harness.families.moe import batches, benchmarks, checks
from fusewright.harness.inputs import BulkInputs
from fusewright.runtime.target import GFX942, has_triton

CPU = torch.device("cpu")
SHAPE = batches.Shape(experts=4, top_k=2, hidden=128, inner=128)


def test_configs_cover_every_format():
    layers = [case.build for case in checks.configs(GFX942) if case.operator == "moe.experts"]
    assert len({(layer.formats[0], layer.tokens) for layer in layers}) == (7 * 3 + 1) * 4


def test_skewed_ids_are_distinct_and_as_uneven_as_granites():
    ids = batches.skewed_ids(BulkInputs(CPU), benchmarks.SHAPES["granite"], 1024)
    assert (ids.diff() > 0).all()
    counts = ids.flatten().bincount().sort(descending=True).values
    assert (counts - 2 * torch.tensor(batches.GRANITE_COUNTS)).abs().max() <= 1


def test_rotated_layers_are_apart_and_fill_the_cold_size():
    inputs = BulkInputs(CPU)
    inputs.cold_bytes = 200_000
    workload = benchmarks.Layer(SHAPE, 1)(inputs)
    assert workload.nbytes == 2 * 3 * 128 * 128 * 9 // 16 + 2 * 128 * 2
    assert len({call.args[1].codes.data_ptr() for call in workload.ours.calls}) * workload.nbytes > inputs.cold_bytes


class PlainHummingLayer(torch.nn.Module):
    """Follows the documented meaning of the arguments of Humming's layer."""

    def __init__(self, shape_n, shape_k, num_experts, torch_dtype, weight_config):
        super().__init__()
        self.shape, self.bits = (num_experts, shape_n, shape_k), int(weight_config["dtype"].removeprefix("uint"))
        self.humming_config = types.SimpleNamespace(to_str=lambda: str(self.shape), block=8 * shape_n // 128)

    def load_from_tensors(self, tensors):
        scales, zero_points = tensors["weight_scale"], tensors["zero_point"]
        self.weight = moe.PackedWeight.from_mlx(
            tensors["weight"], scales, -zero_points * scales, self.bits
        ).dequantize()

    def transform(self):
        assert self.weight.shape == self.shape

    def forward(self, x, outputs, valid_shape_m, compute_config, tuning_config, **routing):
        layout, block = json.loads(compute_config)["gemm_type"], json.loads(tuning_config)["block_shape"][0]
        if layout != self.working_layout:
            raise RuntimeError(f"no kernel for {layout}")
        if layout == "indexed":
            blocks = routing["sorted_ids"][: routing["num_tokens_padded"]].view(-1, block)
            jobs = [(expert, rows[rows >= 0]) for expert, rows in zip(routing["expert_ids"], blocks, strict=False)]
        else:
            jobs = enumerate(torch.arange(valid_shape_m).split(routing["expert_layout"].diff().tolist()))
        for expert, rows in jobs:
            outputs[rows] = (x[rows // routing.get("top_k", 1)].float() @ self.weight[expert].T).to(x.dtype)
        return outputs


@pytest.mark.skipif(not has_triton() or torch.cuda.is_available(), reason="runs its kernels in the interpreter")
@pytest.mark.parametrize("tokens, layout", [(1, "indexed"), (2, "indexed"), (2, "grouped_contiguous")])
def test_the_peers_are_given_the_same_problem(monkeypatch, tokens, layout):
    def heuristics(config, shape_m, gemm_type):
        return {"block_shape": [config.block]}

    built = []
    modules = {
        "humming": dict(__spec__=importlib.machinery.ModuleSpec("humming", None)),
        "humming.layer": dict(HummingLayer=PlainHummingLayer),
        "humming.tune": dict(get_heuristics_config=heuristics),
        "humming.kernel.humming": dict(HummingKernel=types.SimpleNamespace(prepare_kernels=lambda *a: built.append(a))),
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**contents))
    monkeypatch.setattr(PlainHummingLayer, "working_layout", layout, raising=False)
    case = benchmarks.Layer(SHAPE, tokens, 3, humming_tokens=(1, 2), against_dense=tokens == 1, with_ceilings=False)
    measured = Bench(BulkInputs(CPU)).measure("moe", BenchCase("case", case))
    assert measured.ours.problem is None and len(built) == 4
    expected = ["Humming", "grouped_mm bf16"] if tokens == 1 else ["Humming"]
    assert {name: peer.problem for name, peer in measured.peers.items()} == dict.fromkeys(expected)


@pytest.mark.parametrize("case", benchmarks.SMALL_BENCHMARKS[1:], ids=lambda case: case.name)
def test_small_benchmarks_are_right(device, case):
    measured = Bench(BulkInputs(device)).measure("moe", case)
    assert [entry.problem for entry in (measured.ours, *measured.peers.values())] == [None] * (1 + len(measured.peers))
