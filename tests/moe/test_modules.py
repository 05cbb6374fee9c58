import copy
import pickle

import pytest
import torch

from fusewright import moe
from fusewright.harness.families.moe.trials import MXFP4, Format, random_weight


def empty_block(device):
    wide, narrow = (moe.PackedWeight.zeros(shape, device=device) for shape in ((3, 64, 128), (3, 128, 64)))
    return moe.Experts(wide, wide, narrow)


def test_modules_call_their_functions(layer):
    (gate, up, down), (x, ids, weights), bias = layer.matrices, layer.batch(4), layer.inputs.normal(3, 64)
    options = dict(activation="gelu", up_bias=bias)
    assert torch.equal(
        moe.Experts(gate, up, down, **options)(x, ids, weights), moe.experts(x, gate, up, down, ids, weights, **options)
    )
    assert torch.equal(moe.IndexedLinear(gate, bias)(x, ids[:, 0]), moe.indexed_linear(x, gate, ids[:, 0], bias=bias))
    assert torch.equal(moe.Linear(gate[0], bias[0])(x), moe.linear(x, gate[0], bias[0]))
    assert torch.equal(moe.Embedding(gate[0])(ids), moe.embedding(ids, gate[0]))
    assert torch.equal(moe.Embedding(gate[0]).as_linear(x), moe.linear(x, gate[0]))


def test_the_state_dict_holds_mlxs_layout(layer):
    block = moe.Experts(*layer.matrices, down_bias=layer.inputs.normal(3, 128))
    state, parts = block.state_dict(), ("weight", "scales", "biases")
    assert list(state) == [f"{name}_proj.{part}" for name in ("gate", "up", "down") for part in parts] + [
        "down_proj.bias"
    ]
    for part, tensor in zip(parts, layer.matrices[1].to_mlx(), strict=True):
        assert state[f"up_proj.{part}"].dtype == tensor.dtype
        assert torch.equal(state[f"up_proj.{part}"].view(torch.uint8), tensor.view(torch.uint8))
    assert not list(block.parameters())


@pytest.mark.parametrize("on_meta", [False, True])
def test_loading_reads_each_matrixs_format(make_layer, inputs, on_meta):
    formats = Format(3, 32, torch.float16), MXFP4, Format(8)
    source = moe.Experts(*(make_layer(format=format).matrices[index] for index, format in enumerate(formats)))
    block, batch = empty_block("meta" if on_meta else inputs.device), make_layer().batch(4)
    block.load_state_dict(source.state_dict(), assign=on_meta)
    assert torch.equal(block(*batch), source(*batch)) and "mode='mxfp4'" in repr(block.up_proj)


def test_a_shared_placeholder_is_replaced(layer, device):
    block, source, batch = empty_block(device), moe.Experts(*layer.matrices), layer.batch(2)
    assert not block(*batch).any()
    block.load_state_dict(source.state_dict())
    assert torch.equal(block(*batch), source(*batch))


@pytest.mark.parametrize("derive", [copy.deepcopy, lambda weight: weight[:], lambda weight: weight.to(weight.device)])
def test_what_comes_of_a_placeholder_can_be_shared_too(make_layer, device, derive):
    shared = derive(moe.PackedWeight.zeros((3, 64, 128), device=device))
    modules, sources = [moe.IndexedLinear(shared) for _ in range(2)], make_layer().matrices[:2]
    for module, source in zip(modules, sources, strict=True):
        module.load_state_dict(moe.IndexedLinear(source).state_dict())
    assert torch.equal(modules[0].packed.dequantize(), sources[0].dequantize())


def test_one_real_weight_as_both_gate_and_up_loads_two(layer, make_layer):
    gate, _, down = make_layer().matrices
    block, source, batch = moe.Experts(gate, gate, down), moe.Experts(*layer.matrices), layer.batch(2)
    block.load_state_dict(source.state_dict())
    assert torch.equal(block(*batch), source(*batch))


def test_loading_another_group_size_leaves_the_old_weight_whole(inputs):
    old, new = (random_weight(inputs, Format(4, group_size), 8, 128) for group_size in (64, 32))
    module, before = moe.Linear(old), old.dequantize()
    module.load_state_dict(moe.Linear(new).state_dict())
    assert torch.equal(old.dequantize(), before) and torch.equal(module.packed.dequantize(), new.dequantize())


def test_loading_the_same_format_keeps_the_memory(inputs):
    old, new = (
        [moe.PackedWeight.quantize(inputs.normal(3, 64, 64, dtype=torch.bfloat16)) for _ in range(3)] for _ in range(2)
    )
    block = moe.Experts(*old)
    places = [buffer.data_ptr() for buffer in block.buffers()]
    block.load_state_dict(moe.Experts(*new).state_dict())
    assert places == [buffer.data_ptr() for buffer in block.buffers()]
    assert torch.equal(block.down_proj.packed.dequantize(), new[2].dequantize())


def test_bad_state_dicts_are_refused(inputs):
    module = moe.Linear(random_weight(inputs, Format(), 8, 128))
    state = module.state_dict()
    for bad, message in [
        ({**state, "codes": module.codes}, 'Unexpected key.*"codes"'),
        ({}, 'Missing key.*"weight", "scales", "biases"'),
        ({name: tensor[:4] for name, tensor in state.items()}, "scales has shape"),
        ({**state, "weight": state["weight"][:, :7]}, "7 words in a row"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(bad)
    with pytest.raises(RuntimeError, match="biases must be loaded together"):
        module.load_state_dict({name: state[name] for name in ("weight", "scales")}, strict=False)
    assert module.load_state_dict({}, strict=False).missing_keys == ["weight", "scales", "biases"]


def test_casts_leave_the_packed_weights_alone(inputs):
    weight = random_weight(inputs, Format(dtype=torch.float32), 8, 64)
    linear, table = moe.Linear(weight, inputs.normal(8)).bfloat16(), moe.Embedding(weight).half()
    assert torch.equal(linear.packed.dequantize(), weight.dequantize()) and linear.bias.dtype == torch.bfloat16
    assert table(inputs.integers(8, 2)).dtype == torch.float16
    with pytest.raises(TypeError, match="integers of packed weights"):
        linear.type(torch.float16)
    assert linear.to("meta").packed.device.type == "meta" and linear.packed.factors.dtype == torch.float32


def test_copies_and_pickles(layer):
    block, batch = moe.Experts(*layer.matrices, gate_bias=layer.inputs.normal(3, 64)), layer.batch(2)
    for other in copy.deepcopy(block), pickle.loads(pickle.dumps(block)):
        assert torch.equal(other(*batch), block(*batch)) and list(other.state_dict()) == list(block.state_dict())
    assert list(block.up_proj.__getstate__()["_buffers"]) == ["bias"]


@pytest.mark.gpu
def test_loading_any_weights_of_the_same_format_keeps_a_graphs_memory(layer, make_layer):
    """On a CPU, weights that need a correction have another shape in memory."""
    block = moe.Experts(*make_layer().matrices)
    places = [buffer.data_ptr() for buffer in block.buffers()]
    block.load_state_dict(moe.Experts(*layer.matrices).state_dict())
    assert places == [buffer.data_ptr() for buffer in block.buffers()]
    assert torch.equal(block.down_proj.packed.dequantize(), layer.matrices[2].dequantize())


def test_the_weight_attribute_is_dequantised_and_read_only(device):
    packed = moe.PackedWeight.quantize(torch.randn(40, 64, device=device))
    layer, dense = moe.Linear(packed).half(), moe.embedding(torch.arange(40, device=device), packed, torch.float16)
    torch.testing.assert_close(dense, packed.dequantize(torch.float16))  # a GPU fuses the multiply and the add
    assert isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.float16 and not list(layer.parameters())
    for rows in slice(None), slice(3, 99, 2), slice(9, 2), slice(-7, None), 5:
        assert torch.equal(layer.weight[rows], dense[rows])
    assert torch.equal(layer.weight[4:][::3].T + 0, dense[4:][::3].T)
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight[:4].zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.neg(dense, out=layer.weight),
        lambda: setattr(layer.weight, "data", dense),
        lambda: setattr(layer, "weight", torch.nn.Parameter(dense)),
    ):
        with pytest.raises(TypeError, match="cannot be changed in place"):
            write()
