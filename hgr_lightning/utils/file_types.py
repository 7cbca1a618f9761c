"""Identification of files that are commonly passed in place of an image or a model."""

import re
from pathlib import Path

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page, probably from a failed download; download the file again",
    rb"(?s)....ftyp(iso|mp4|qt|M4V|3gp|avc1)|\x1aE\xdf\xa3|RIFF....AVI ": "a video; extract its frames as images",
}
_SUFFIXES = {
    ".onnx": "an ONNX file, which ONNX Runtime runs; pass the model directory that it was exported from",
    ".safetensors": "a safetensors file; pass the model directory that contains it and config.json",
}


def describe_wrong_file_type(path: Path, *, check_suffix: bool = False) -> str | None:
    """Return what an unreadable file is and what to do about it, or None if its type is not recognized."""
    with path.open("rb") as file:
        header = file.read(64)
    descriptions = (description for pattern, description in _SIGNATURES.items() if re.match(pattern, header))
    return next(descriptions, _SUFFIXES.get(path.suffix.lower()) if check_suffix else None)
