"""Finds a checkpoint's files, in a folder or on the hub. Only JSON, templates and safetensors are read."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import OctavoError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
)


@dataclass(frozen=True)
class Checkpoint:
    """`folder` holds the small files. Weights are fetched only by `weight_files`."""

    name: str
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        if not name:
            raise OctavoError("The model's name is empty.")
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if folder.exists() or name.startswith((".", "/", "~")):
                raise OctavoError(f"{name} is not a folder. Name a checkpoint's folder or a model on the hub.")
            folder = _download(name, revision, list(SMALL_FILES))
        checkpoint = cls(name, folder)
        if not (folder / "config.json").is_file():
            checkpoint.refuse_adapter()
            raise OctavoError(f"{name} has no config.json, so it is not a checkpoint that Octavo can load.")
        return checkpoint

    def refuse_adapter(self) -> None:
        """transformers applies an adapter that lies beside the weights, so the weights alone are another model."""
        if (self.folder / ADAPTER_CONFIG).is_file():
            raise OctavoError(
                f"{self.name} holds an adapter ({ADAPTER_CONFIG}), which Octavo does not apply. Merge it into its "
                f"base model with peft's merge_and_unload, and serve the result from a folder with no {ADAPTER_CONFIG}."
            )

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if the checkpoint has no such file."""
        path = self.folder / file
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise OctavoError(f"Cannot read {path}: {error}") from None
        if not isinstance(content, dict):
            raise OctavoError(f"{path} must hold a JSON object.")
        return content

    def weight_files(self) -> list[Path]:
        files = self.read_json(INDEX).get("weight_map", {})
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise OctavoError(f"The weight_map of {INDEX} must give a file's name for each tensor.")
        names = sorted(set(files.values())) or [SINGLE_FILE]
        if outside := [name for name in names if Path(name).name != name]:
            raise OctavoError(f"{INDEX} names a file outside the checkpoint: {outside[0]!r}.")
        paths = [self.folder / name for name in names]
        if not Path(self.name).expanduser().is_dir() and not all(path.is_file() for path in paths):
            # A snapshot's folder is named after its commit, so the weights match the config.
            _download(self.name, self.folder.name, names)
        if missing := [path.name for path in paths if not path.is_file()]:
            raise OctavoError(
                f"{self.name} has no {missing[0]}. Octavo loads {SINGLE_FILE}, or the files that {INDEX} "
                "lists; it does not load consolidated.safetensors, .bin or GGUF files."
            )
        return paths


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if files == list(SMALL_FILES) else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        raise OctavoError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise OctavoError(f"{name} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OctavoError(
            f"{name} is neither a folder nor a model on the hub. If the model is private, set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client raises its HTTP library's errors as they are
        raise OctavoError(f"Cannot download {name}: {' '.join(str(error).split())}") from None
