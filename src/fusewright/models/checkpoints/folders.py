"""Finding a checkpoint's folder, on disk or on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path

from fusewright.models.checkpoints import staging
from fusewright.models.checkpoints.architectures import architecture_of
from fusewright.models.checkpoints.shards import INDEX, WEIGHTS, read_json
from fusewright.models.checkpoints.staging import CONFIG

GENERATION = "generation_config.json"
TOKENIZER = (
    "tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip


def _download(name: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        config = Path(hub.hf_hub_download(name, CONFIG, revision=revision))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{name} is no folder, and the Hub gave no {CONFIG} for it: {error}") from error
    architecture_of(read_json(config).get("model_type"))  # before the large files
    with contextlib.suppress(LocalEntryNotFoundError):  # offline, what the cache holds may be enough
        patterns = [GENERATION, *TOKENIZER, *((WEIGHTS, INDEX) if weights else ())]
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    return config.parent


def find(name_or_path: str | os.PathLike[str], revision: str | None, weights: bool = True) -> Path:
    """Without `weights`, only the small files are downloaded."""
    folder = Path(name_or_path).expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; accepted: the folder that holds {CONFIG} and the weights")
    if not folder.exists():
        if isinstance(name_or_path, str) and not folder.is_absolute() and not name_or_path.startswith("."):
            return _download(name_or_path, revision, weights)
        raise FileNotFoundError(f"the folder {folder} does not exist")
    staging.recover(folder)
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder / CONFIG} is missing")
    return folder.absolute()


def tokenizer_files(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for pattern in TOKENIZER for file in folder.glob(pattern)]
