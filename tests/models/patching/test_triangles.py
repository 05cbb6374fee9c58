import copy
import functools

import pytest
import torch
from torch import nn

import fusewright
from fusewright import models
from fusewright.harness import accuracy


class TriangleMultiplicationIncoming(nn.Module):
    """With Boltz's names."""

    def __init__(self, dim=32):
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.p_in, self.g_in = (nn.Linear(dim, 2 * dim, bias=False) for _ in range(2))
        self.p_out, self.g_out = (nn.Linear(dim, dim, bias=False) for _ in range(2))

    def forward(self, x, mask, use_kernels=False):
        x = self.norm_in(x)
        a, b = (self.p_in(x) * self.g_in(x).sigmoid() * mask[..., None]).chunk(2, -1)
        return self.p_out(self.norm_out(torch.einsum("bkic,bkjc->bijc", a, b))) * self.g_out(x).sigmoid()


@pytest.fixture
def inputs(device):
    return torch.randn(1, 9, 9, 32, device=device), (torch.rand(1, 9, 9, device=device) < 0.8).float()


@pytest.fixture
def tree(device):
    return nn.ModuleDict({"fits": TriangleMultiplicationIncoming(), "odd": TriangleMultiplicationIncoming(24)}).to(
        device
    )


def fused_calls(call, backend="reference"):
    with fusewright.backend(backend), fusewright.trace() as calls:
        return call(), len(calls)


def test_a_tree_of_plain_modules(tree, inputs, single_kernel_backend):
    def train():
        out = tree["fits"](inputs[0], mask=inputs[1], use_kernels=False)
        return out, *torch.autograd.grad(out.sin().sum(), list(tree["fits"].parameters()))

    expected, names = train(), list(tree.state_dict())
    report = models.patch(tree)
    assert report.changed == ["fits"] and "24" in report.left["odd"] and list(tree.state_dict()) == names
    found, calls = fused_calls(train, single_kernel_backend)
    assert calls and all((a - b).norm() <= accuracy.CHAIN * b.norm() for a, b in zip(found, expected, strict=True))
    models.unpatch(tree)
    assert fused_calls(train)[1] == 0


def test_a_copy_runs_its_own_weights(tree, inputs):
    expected = tree["fits"](*inputs)
    models.patch(tree, triangle_precision="full")
    twin = copy.deepcopy(tree)
    nn.init.zeros_(tree["fits"].p_out.weight)
    found, calls = fused_calls(lambda: twin["fits"](*inputs))
    assert calls == 1
    torch.testing.assert_close(found, expected)


def test_a_patched_layer_compiles_as_one_graph(tree, inputs):
    expected = tree["fits"](*inputs)
    models.patch(tree, triangle_precision="full")
    found, calls = fused_calls(lambda: torch.compile(tree["fits"], fullgraph=True, backend="eager")(*inputs))
    assert calls == 1
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("change", ["adapter", "hook", "backward hook", "fp64", "learnt mask", "[1, N]", "[N]"])
def test_calls_that_the_fused_layer_cannot_serve_stay_stock(tree, inputs, change):
    layer, (pair, mask) = tree["fits"], inputs
    models.patch(tree)
    if change == "adapter":
        layer.p_out = nn.Sequential(layer.p_out, nn.Tanh())
    elif change == "hook":
        layer.p_out.register_forward_hook(lambda module, inputs, out: 2 * out)
    elif change == "backward hook":
        layer.p_out.register_full_backward_pre_hook(lambda module, gradients: None)
    elif change == "fp64":
        layer, pair = layer.double(), pair.double()
    elif change.endswith("N]"):
        mask = mask[:, 0] if change == "[1, N]" else mask[0, 0]
    mask.requires_grad_(change == "learnt mask")
    found, calls = fused_calls(lambda: layer(pair, mask))
    assert calls == 0 and torch.equal(found, type(layer).forward(layer, pair, mask))


class PickyLayerNorm(nn.LayerNorm):
    """Like Protenix's, it runs only once it has been moved."""

    moved, factor = False, 1

    def _apply(self, *arguments):
        self.moved = True
        return super()._apply(*arguments)

    def forward(self, x):
        if not self.moved:
            raise RuntimeError("input must be a CUDA tensor")
        return self.factor * super().forward(x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_model_is_patched_before_it_is_moved(inputs, device, factor, compiled):
    layer = TriangleMultiplicationIncoming()
    layer.norm_out = PickyLayerNorm(32)
    layer.norm_out.factor = factor
    assert models.patch(layer, triangle_precision="full").changed == [""]
    layer.to(device)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    found, calls = fused_calls(lambda: run(*inputs))
    assert calls == (factor == 1)
    torch.testing.assert_close(found, type(layer).forward(layer, *inputs))


def test_a_layer_whose_forward_was_replaced_is_left(tree, inputs):
    layer, stock = tree["fits"], tree["fits"].forward
    layer.forward = functools.wraps(stock)(lambda *arguments: -stock(*arguments))
    assert "replaced its forward" in models.patch(tree).left["fits"]
    assert torch.equal(fused_calls(lambda: layer(*inputs))[0], -stock(*inputs))


def test_esmfold_folds_as_before():
    transformers = pytest.importorskip("transformers")
    structure = dict(sequence_dim=16, pairwise_dim=16, ipa_dim=4, resnet_dim=8, num_heads_ipa=2, num_blocks=1)
    trunk = dict(num_blocks=1, sequence_state_dim=32, pairwise_state_dim=32, structure_module=structure)
    config = transformers.EsmConfig(
        vocab_size=33, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, pad_token_id=1,
        position_embedding_type="rotary", is_folding_model=True, esmfold_config=dict(trunk=trunk, fp16_esm=False),
    )  # fmt: skip
    model, residues = transformers.EsmForProteinFolding(config).eval(), torch.randint(20, (1, 11))
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.Linear.reset_parameters(layer)  # some start at zero
    expected = model(residues, num_recycles=1)
    report = models.patch(model, triangle_precision="full")
    layers = "tri_mul_in", "tri_mul_out", "tri_att_start", "tri_att_end", "mlp_pair"
    assert {f"trunk.blocks.0.{name}" for name in layers} <= {*report.changed}
    with fusewright.backend("reference"), fusewright.trace() as calls:
        found = model(residues, num_recycles=1)
    assert sum(call.operator.startswith("trimul") for call in calls) == 4
    assert sum(call.operator == "pairformer.triangle_attention" for call in calls) == 4
    torch.testing.assert_close((found.s_z, found.positions), (expected.s_z, expected.positions), atol=1e-4, rtol=1e-4)
    with fusewright.trace() as calls:
        assert torch.equal(model(residues, num_recycles=1).s_z, expected.s_z) and not calls  # the CPU stays stock
