"""The "trimul" task in small. `fusewright check trimul --every-config` has its own tests, on a GPU."""

import pytest
import torch
from torch.nn.functional import layer_norm

from fusewright.compat.gpumode import trimul

DIM, HIDDEN = 64, 32


@pytest.fixture
def task(device):
    weights = {f"{name}.weight": torch.randn(HIDDEN, DIM) / HIDDEN**0.5 for name in ("left_proj", "right_proj")}
    weights |= {f"{name}_gate.weight": torch.randn(HIDDEN, DIM) / HIDDEN**0.5 for name in ("left", "right", "out")}
    weights["to_out.weight"] = torch.randn(DIM, HIDDEN) / DIM**0.5
    for name, width in ("norm", DIM), ("to_out_norm", HIDDEN):
        weights |= {f"{name}.weight": torch.randn(width), f"{name}.bias": torch.randn(width)}
    x, mask = torch.empty(1, 12, 12, DIM).cauchy_(0, 2), torch.randint(2, (1, 12, 12))
    weights = {key: tensor.to(device) for key, tensor in weights.items()}
    return x.to(device), mask.to(device), weights, {"dim": DIM, "hidden_dim": HIDDEN}


def test_every_element_is_within_the_tasks_tolerance(backend, task):
    x, mask, w, _ = task
    x = layer_norm(x, (DIM,), w["norm.weight"], w["norm.bias"])
    left, right = (
        x @ w[f"{side}_proj.weight"].T * mask[..., None] * (x @ w[f"{side}_gate.weight"].T).sigmoid()
        for side in ("left", "right")
    )
    t = torch.einsum("bikd,bjkd->bijd", left, right)
    t = layer_norm(t, (HIDDEN,), w["to_out_norm.weight"], w["to_out_norm.bias"])
    expected = (t * (x @ w["out_gate.weight"].T).sigmoid()) @ w["to_out.weight"].T
    torch.testing.assert_close(trimul(task), expected, rtol=2e-2, atol=2e-2)


def test_bad_input(task):
    x, mask, weights, config = task
    with pytest.raises(TypeError, match="data has 3 items"):
        trimul(task[:3])
    with pytest.raises(ValueError, match="one that has 'left_proj.weight'"):
        trimul((x, mask, {}, config))
    with pytest.raises(ValueError, match=r"has the entries \['to_out.bias'\]"):
        trimul((x, mask, weights | {"to_out.bias": x[0, 0, 0]}, config))
    with pytest.raises(ValueError, match=r"left_proj.weight'\] has shape"):
        trimul((x, mask, weights, config | {"hidden_dim": 64}))
