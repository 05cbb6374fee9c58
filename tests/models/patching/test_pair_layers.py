"""The real blocks of protein models, with random weights. A package that is not installed is skipped."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fusewright
from fusewright import models
from fusewright.harness import accuracy

SINGLE, PAIR, LENGTH = 32, 32, 7
KERNELS_ON_A_GPU = "portable" if torch.cuda.is_available() else "reference"
FUSED = {"pairformer.triangle_attention", "pairformer.pair_transition", "trimul.triangle_multiplication"}


def boltz(v2=True):
    pytest.importorskip("einops")
    layer = pytest.importorskip("boltz.model.layers.pairformer").PairformerLayer(SINGLE, PAIR, 2, 0.25, 16, 2, v2=v2)
    if not v2:  # only its attention differs
        return layer.attention, lambda block, s, z, mask, pair_mask: [block(s, z, mask)]
    return layer, lambda block, *inputs: block(*inputs, use_kernels=asks_for_kernels(block))


def asks_for_kernels(block):
    """Each package's own kernels are asked for only of a patched block, which must not need them."""
    return any(hasattr(part, "_fusewright_fused") for part in block.modules())


def boltz_1():
    return boltz(v2=False)


def openfold3():
    blocks = pytest.importorskip("openfold3.core.model.latent.base_blocks")
    layer = blocks.PairBlock(PAIR, 32, 16, 2, "swiglu", 2, 0.25, False, 1e9)

    def run(block, s, z, mask, pair_mask):
        options = dict(inplace_safe=True, chunk_size=4, use_triton_triangle_kernels=asks_for_kernels(block))
        return [block(z.clone(), pair_mask, **({} if block.training else options))]

    return layer, run


def protenix():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERNORM_TYPE", "torch")  # its default builds a CUDA extension
        blocks = pytest.importorskip("protenix.model.modules.pairformer")

    def run(block, s, z, mask, pair_mask):
        kernel = "cuequivariance" if asks_for_kernels(block) else "torch"
        return block(s[0], z[0].clone(), None, kernel, kernel, inplace_safe=not block.training)

    return blocks.PairformerBlock(2, PAIR, SINGLE, 32, 16, 2), run


def esmfold():
    configs = pytest.importorskip("transformers.models.esm.configuration_esm")
    blocks = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    config = configs.TrunkConfig(sequence_state_dim=SINGLE, pairwise_state_dim=PAIR, pairwise_head_width=16)
    return blocks.EsmFoldTriangularSelfAttentionBlock(config), lambda block, s, z, mask, _: block(s, z, mask=mask)


def randomised(block, device):
    for parameter in block.parameters():  # some start at zero
        nn.init.normal_(parameter, *((0, parameter.shape[1] ** -0.5) if parameter.dim() == 2 else (0.5, 0.2)))
    return block.to(device)


@pytest.fixture
def inputs(device):
    mask = (torch.arange(LENGTH, device=device) < torch.tensor([[LENGTH - 1], [LENGTH - 2]], device=device)).float()
    s, z = torch.randn(2, LENGTH, SINGLE, device=device), torch.randn(2, LENGTH, LENGTH, PAIR, device=device)
    return s.requires_grad_(), z.requires_grad_(), mask, mask[:, None] * mask[:, :, None]


def results(block, run, inputs, autocast=False):
    """The outputs, and in training the gradients of a loss that leaves out the padding, as the models' losses do."""
    torch.manual_seed(1)
    with torch.set_grad_enabled(block.training), torch.autocast(inputs[0].device.type, torch.bfloat16, autocast):
        outputs = list(run(block, *inputs))
    if not block.training:
        return outputs
    masks = [inputs[3] if out.shape[-3:-1] == (LENGTH, LENGTH) else inputs[2] for out in outputs]
    loss = sum((out.sin() * mask[..., None]).sum() for out, mask in zip(outputs, masks, strict=True))
    gradients = torch.autograd.grad(loss, [*inputs[:2], *block.parameters()], materialize_grads=True)
    return [*outputs, *gradients]


def served(call, backend="reference"):
    with fusewright.backend(backend), fusewright.trace() as calls:
        return call(), {each.operator for each in calls}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("make", [boltz, boltz_1, openfold3, protenix, esmfold])
def test_a_patched_block_gives_the_same_outputs_and_gradients(make, training, inputs, device):
    block, run = make()
    block = randomised(block, device).train(training)
    expected, names = results(block, run, inputs), list(block.state_dict())
    report = models.patch(block, triangle_precision="full")
    assert list(block.state_dict()) == names and len(report.findings) == len({*report.changed, *report.left})
    assert {*report.left} == {protenix: {"attention_pair_bias"}, esmfold: {"seq_attention"}}.get(make, set())
    found, operators = served(lambda: results(block, run, inputs), KERNELS_ON_A_GPU)
    assert make is boltz_1 or FUSED <= operators
    assert ("pairformer.pair_bias" in operators) == (make in (boltz, boltz_1))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [boltz, openfold3, protenix, esmfold])
def test_a_block_under_autocast_keeps_its_dtypes(make, inputs, device):
    block, run = make()
    block = randomised(block, device).eval()
    exact, stock = results(block, run, inputs), results(block, run, inputs, autocast=True)
    models.patch(block)
    found, operators = served(lambda: results(block, run, inputs, autocast=True), KERNELS_ON_A_GPU)
    assert FUSED <= operators and [each.dtype for each in found] == [each.dtype for each in stock]
    assert torch.dist(found[-1], exact[-1]) <= accuracy.CHAIN * exact[-1].norm()


class PairTransition(nn.Module):
    """With OpenFold's names. It is not on PyPI."""

    def __init__(self, dim=PAIR):
        super().__init__()
        self.layer_norm, self.relu = nn.LayerNorm(dim, eps=0.1), nn.ReLU()
        self.linear_1, self.linear_2 = nn.Linear(dim, 64), nn.Linear(64, dim)

    def forward(self, z, mask=None, chunk_size=None):
        return self.linear_2(self.relu(self.linear_1(self.layer_norm(z)))) * mask[..., None]


@pytest.mark.parametrize("how", ["deep copy", "pickle", "compiled", "unpatched"])
def test_what_is_made_of_a_patched_layer(how, inputs, device):
    layer, (_, z, _, mask) = PairTransition().to(device), inputs
    expected = layer(z, mask)
    models.patch(layer, triangle_precision="full")
    if how == "compiled":
        twin = torch.compile(layer, fullgraph=True, backend="eager")
    else:
        twin = pickle.loads(pickle.dumps(layer)) if how == "pickle" else copy.deepcopy(layer)
        nn.init.zeros_(layer.linear_2.weight)
    if how == "unpatched":
        models.unpatch(twin)
    found, operators = served(lambda: twin(z=z, mask=mask))
    assert bool(operators) == (how != "unpatched")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("change", ["adapter", "hook", "activation", "fp64", "learnt mask", "[N, N]"])
def test_calls_that_the_fused_layer_cannot_serve_stay_stock(change, inputs, device):
    layer, (_, z, _, mask) = PairTransition().to(device), inputs
    models.patch(layer)
    if change == "adapter":
        layer.linear_1 = nn.Sequential(layer.linear_1, nn.Tanh())
    elif change == "hook":
        layer.relu.register_forward_hook(lambda module, inputs, out: 2 * out)
    elif change == "activation":
        layer.relu = nn.GELU()
    elif change == "fp64":
        layer, z = layer.double(), z.double()
    mask = mask[0] if change == "[N, N]" else mask.requires_grad_(change == "learnt mask")
    found, operators = served(lambda: layer(z, mask))
    assert not operators and torch.equal(found, PairTransition.forward(layer, z, mask))


def test_dropout_inside_esmfolds_transition_stays_stock(inputs, device):
    layer = esmfold()[0].mlp_pair.to(device)
    layer.mlp[4].p = 0.5
    models.patch(layer)
    assert not served(lambda: layer(inputs[1]))[1] and served(lambda: layer.eval()(inputs[1]))[1]


class MovedLayerNorm(nn.LayerNorm):
    """Like Protenix's, it runs only on a GPU."""

    moved, factor = False, 1

    def forward(self, x):
        if not self.moved:
            raise RuntimeError("input must be a CUDA tensor")
        return self.factor * super().forward(x)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_part_that_could_not_run_is_tried_in_the_first_call(factor, inputs, device):
    layer = PairTransition()
    layer.layer_norm = MovedLayerNorm(PAIR)
    assert models.patch(layer, triangle_precision="full").changed == [""]
    layer.to(device).layer_norm.moved, layer.layer_norm.factor = True, factor
    found, operators = served(lambda: layer(inputs[1], inputs[3]))
    assert bool(operators) == (factor == 1)
    torch.testing.assert_close(found, PairTransition.forward(layer, inputs[1], inputs[3]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: setattr(layer, "inf", 1e4), "`inf` is under"),
        (lambda layer: setattr(layer.mha, "linear_g", None), "not named as"),
        (lambda layer: setattr(layer.mha, "linear_q", nn.Linear(PAIR, PAIR)), "linear_q has a bias"),
        (lambda layer: setattr(layer.mha, "q_norm", nn.LayerNorm(16)), "also holds mha.q_norm"),
        (lambda layer: setattr(layer.linear, "precision", torch.float32), "precision of its own"),
        (lambda layer: layer.mha.register_forward_hook(print), "mha has hooks"),
    ],
)
def test_the_report_says_why_an_attention_is_left(change, reason):
    layer = esmfold()[0].tri_att_end
    change(layer)
    assert reason in models.patch(layer).left[""]


@pytest.mark.parametrize("channels", [256, 384])
def test_a_wide_transition_is_left(channels):
    assert f"channels is {channels}" in models.patch(PairTransition(channels)).left[""]
