"""A pretrained model's files. A `source` is a name on the Hugging Face hub, or a folder."""

import json
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
from tokenizers import CompiledTokenizer, Tokenizer


def fetch(source: str, name: str) -> Path:
    if Path(source).is_dir():
        return Path(source, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # The plain progress bar will do.
        return Path(huggingface_hub.hf_hub_download(source, name))


def read_config(source: str, architecture: dict[str, Any], example: str) -> dict[str, Any]:
    """Reads the config. If it departs from `architecture`, the error points to `example`."""
    path = fetch(source, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}. Mend it, or download it again.") from None
    for key, supported in architecture.items():
        if config.get(key, supported) != supported:
            raise ValueError(
                f"{source} has {key}={config[key]!r}, but only {supported!r} is implemented. "
                f"Use {example}."
            )
    return config


def read_tokenizer(source: str) -> CompiledTokenizer:
    return Tokenizer.from_file(str(fetch(source, "tokenizer.json"))).compile()
