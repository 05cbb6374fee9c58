"""The step's kernels, against fp64."""

import pytest
import torch

from fusewright.harness import accuracy
from fusewright.mla.absorb.api import absorb
from fusewright.norm.add_rms.api import add_rms
from fusewright.norm.add_rms_linear.api import add_rms_linear

pytestmark = pytest.mark.usefixtures("single_kernel_backend")


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(shape).to(device, torch.bfloat16)


def error(ours, exact):
    return ((ours.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def normalized(x, weight):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight.double()


@pytest.mark.parametrize("whole", [True, False])
def test_add_rms(random, whole):
    update, weight = random(3, 400)[:, 8:328], random(320)
    residual, extra = (random(3, 320), random(3, 320)) if whole else (None, None)
    total, out = add_rms(residual, update, extra, weight, 0.1, 0.22)
    assert torch.equal(total, residual + (update + extra) * 0.22 if whole else update * 0.22)
    assert error(out, normalized(total, weight)) <= accuracy.CHAIN


@pytest.mark.parametrize("weighted", [True, False])
def test_add_rms_with_a_norm_before_the_sum(random, weighted):
    (residual, update, extra), (first, second), scale = random(3, 3, 320), random(2, 320), random(1)
    weight = second if weighted else None
    total, out = add_rms(residual, update, extra, weight, 0.1, 0.5, offset=1.0, update_weight=first, scale=scale)
    assert error(total, (residual + normalized(update + extra, first.double() + 1) * 0.5) * scale) <= accuracy.CHAIN
    assert error(out, normalized(total, second.double() * weighted + 1)) <= accuracy.CHAIN


@pytest.mark.parametrize(
    ("tokens", "rows", "dtype", "offset"), [(1, 3, torch.float32, 0.0), (9, 37, torch.bfloat16, 1.0)]
)
def test_add_rms_linear(random, tokens, rows, dtype, offset):
    (residual, update), weight, projection = random(2, tokens, 328)[..., 8:], random(320), random(320, rows).T
    bias = random(rows) if tokens > 1 else None
    *both, projected = add_rms_linear(residual, update, weight, projection, bias, 0.1, 0.22, dtype, offset=offset)
    assert all(map(torch.equal, both, add_rms(residual, update, None, weight, 0.1, 0.22, offset=offset)))
    assert projected.dtype == dtype
    assert error(projected, both[1].double() @ projection.double().T + (0 if bias is None else bias)) <= 5e-3


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(2, 72, 96), (1, 3, 4200), (17, 72, 600)])
@pytest.mark.parametrize("transposed", [False, True])
def test_absorb(random, tokens, rows, columns, transposed):
    x, weight = random(tokens, 3, columns + 8)[..., :columns], random(3, rows, columns)
    weight = weight.mT.contiguous().mT if transposed else weight
    out = random(tokens, 3, rows + 8).fill_(torch.nan)
    absorb(x, weight, out[..., :rows])
    assert error(out[..., :rows], torch.einsum("thk,hnk->thn", x.double(), weight.double())) <= 5e-3
    assert out[..., rows:].isnan().all()


def step(random, device, arrange):
    (q, k, v), weight = map(arrange, random(3, 2, 2, 32)), arrange(random(32))
    absorbed = absorb(q, arrange(random(2, 16, 32)), arrange(random(2, 2, 16)))
    return absorbed, *add_rms(q[0], k[0], v[0], weight, 0.1, update_weight=weight)


def test_any_strides(random, device):
    results = []
    for arrange in torch.clone, lambda tensor: tensor.repeat_interleave(2, -1)[..., 1::2]:
        torch.manual_seed(0)
        results.append(step(random, device, arrange))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, cache: add_rms(None, x[0], None, x[0, 0, :8], 0.1), ValueError, "weight has shape"),
        (lambda x, cache: absorb(x, cache[0].float(), x), TypeError, "weight has dtype"),
        (lambda x, cache: absorb(x, cache[0], x), ValueError, "out overlaps x"),
    ],
)
def test_bad_input_is_named(random, call, error, message):
    with pytest.raises(error, match=message):
        call(random(2, 2, 16), random(2, 2, 16, 16))
