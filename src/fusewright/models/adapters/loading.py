"""An adapter for generation, as the commands load it."""

import importlib.util
import os
import re
from typing import Any

# The parts of a multimodal model that text does not pass through.
TOWER = re.compile(r"\.(vision_|audio_|visual\.|embed_vision\.|embed_audio\.|multi_modal_projector\.)")


def load_adapter(model: Any, name_or_path: str | os.PathLike[str]) -> Any:
    """Puts an adapter in PEFT's format into `model`, and returns that. It must have been trained on such a model."""
    if not importlib.util.find_spec("peft"):
        raise ModuleNotFoundError('an adapter needs PEFT: run `pip install -e ".[lora]"` in the checkout')
    import peft

    name = os.path.expanduser(name_or_path)
    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(f"{name} acts on the prompt; accepted: an adapter that only changes layers, such as LoRA")
    adapted = peft.get_peft_model(model, config)
    renaming = getattr(model, "_checkpoint_conversion_mapping", None)
    try:
        result = adapted.load_adapter(name, "default", torch_device=str(model.device), key_mapping=renaming)
    except RuntimeError as error:
        raise ValueError(f"{name} does not fit this model: {' '.join(str(error).split())[:400]}") from error
    extra = [key for key in result.unexpected_keys if not TOWER.search(key)]
    if strays := extra or result.missing_keys:
        problem = "the model has no place for" if extra else "it lacks"
        raise ValueError(f"{name} does not fit this model: {problem} {strays[0]}")
    return model.eval()
