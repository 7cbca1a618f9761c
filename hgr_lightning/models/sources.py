"""Resolution of a model source: a directory, an SCHP checkpoint or a Hugging Face Hub id."""

import re
from pathlib import Path

from hgr_lightning.config.filenames import CONFIG, TRAINING_RECORD, WEIGHTS
from hgr_lightning.errors import UserError
from hgr_lightning.utils.file_types import describe_wrong_file_type

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".onnx", ".safetensors")


def _is_hub_id(source: str) -> bool:
    """Return whether `source` is a Hub id, and not a mistyped path such as outputs/modle that must stay local."""
    is_well_formed = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
    return is_well_formed and not Path(source).parent.exists() and not source.endswith(_CHECKPOINT_SUFFIXES)


def locate_model(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        if not (isinstance(source, str) and _is_hub_id(source)):
            raise UserError(f"There is no model at {path}. Pass a model directory, an SCHP .pth or a Hub id.")
        from huggingface_hub import snapshot_download

        try:
            path = Path(snapshot_download(source, allow_patterns=[CONFIG, WEIGHTS, TRAINING_RECORD]))
        except Exception as error:  # The Hub client passes on its HTTP library's errors.
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
                raise UserError(
                    f"{source} is not a local path, and the Hub has no such repository that you may read. Check the "
                    "spelling. If it is private or gated, get access and log in with `hf auth login`, or set HF_TOKEN."
                ) from None
            cause = str(error).strip().split("\n")[0][:200]
            raise UserError(f"{source} is not a local path, and the download from the Hub failed: {cause}") from None
    if missing := [file.name for file in list_model_files(path) if not file.is_file()]:
        hint = f" Did you mean {path / 'model'}?" if (path / "model" / CONFIG).is_file() else ""
        raise UserError(f"{path} is not a model directory: it has no {' or '.join(missing)}.{hint}")
    for file in list_model_files(path):
        if description := describe_wrong_file_type(file, check_suffix=file == path):
            raise UserError(f"{file} is {description}.")
    return path


def list_model_files(located: Path) -> list[Path]:
    return [located / CONFIG, located / WEIGHTS] if located.is_dir() else [located]
