"""Tiny random checkpoints of any architecture, written by transformers, with configs as they are published."""

import copy
import json

import torch

from fusewright.models import architectures

VOCABULARY = 96


def tiny_settings(model_type, for_mlx=True, **changes):
    """`config.json`. With `for_mlx`, it leaves out what mlx-lm would ignore. `changes` go to the text model."""
    architecture = architectures.get(model_type)
    settings = copy.deepcopy(architecture.tiny) | dict(model_type=model_type, torch_dtype="bfloat16")
    settings |= architecture.mlx_assumes if for_mlx else {}
    settings.get("text_config", settings).update(changes)
    return settings


def randomize(model, seed=0):
    """No weight is left at 0 or 1, and the bias by which experts are chosen is in fp32, as published."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = module.e_score_correction_bias.float()
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("sinks"):  # large enough to take a share of the softmax
            tensor.copy_(noise + 2)
        elif tensor.dim() == 1:
            tensor.copy_(noise / 8 + (0 if name.endswith("A_log") else tensor))
        elif tensor.dim() > 1:
            tensor.copy_((noise / tensor.shape[-1] ** 0.5).bfloat16())
    return model


def stock_model(settings, dtype=torch.bfloat16):
    """transformers' own random model for `config.json`, with its towers if it is multimodal."""
    import transformers

    settings = {key: value for key, value in copy.deepcopy(settings).items() if key != "torch_dtype"}
    if (architecture := architectures.get(settings["model_type"])).runs_as and not architecture.towers:
        settings["model_type"] = architecture.runs_as[0]
    kind = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(**settings), dtype=dtype, trust_remote_code=False)
    return randomize(model).eval()


def write_tokenizer(folder):
    """Its words are "w0", "w1" and so on."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2").save_pretrained(folder)


def write_tiny(folder, model_type, saving=None, *, for_mlx=True, **changes):
    """Writes a bf16 checkpoint with a tokenizer, and returns transformers' model. `saving` is for `save_pretrained`."""
    settings = tiny_settings(model_type, for_mlx, **changes)
    model = stock_model(settings)
    model.save_pretrained(folder, **saving or {})
    (folder / "config.json").write_text(json.dumps(settings))
    write_tokenizer(folder)
    return model


def _gpt_oss(model, tensors, settings):
    """Its experts are in MXFP4. The model takes the values that transformers decodes from them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(2)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    settings["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"])


def _qwen3_vl_moe(model, tensors, settings):
    """Its tables are [E, inputs, outputs]."""
    for name, weight in model.state_dict().items():
        if ".experts." in name:
            tensors[name] = weight.mT.contiguous()


def _gemma4(model, tensors, settings):
    """The layers that read another's cache still have k and v."""
    for name in list(tensors):
        if ".layers.0.self_attn.k_" in name or ".layers.0.self_attn.v_" in name:
            tensors[name.replace(".layers.0.", ".layers.2.")] = tensors[name].clone()


def _qwen3_5_moe(model, tensors, settings):
    """Its experts are whole tables, and it has a layer that predicts a further token."""
    for name in [name for name in tensors if ".experts." in name]:
        del tensors[name]
    tensors |= {name: weight.clone() for name, weight in model.state_dict().items() if ".experts." in name}
    tensors["mtp.norm.weight"] = torch.ones(4)


PUBLISHED = dict(gpt_oss=_gpt_oss, qwen3_vl_moe=_qwen3_vl_moe, gemma4=_gemma4)
PUBLISHED |= dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _qwen3_5_moe)


def write_published(folder, model_type, **changes):
    """`write_tiny`, but in the publisher's form where that is not what transformers saves."""
    from safetensors.torch import load_file, save_file

    model = write_tiny(folder, model_type, **changes)
    if model_type in PUBLISHED:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        PUBLISHED[model_type](model, tensors, settings := tiny_settings(model_type, **changes))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(settings))
    return model
