"""Selection of the device and the precision."""

import re
import warnings

import torch

from hgr_lightning.errors import UserError

DTYPES = {"bf16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Explain why this build of torch cannot run on a CUDA device, or return None if it can."""
    if torch.version.cuda is None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    architectures = torch.cuda.get_arch_list()
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        # Machine code runs on later minor versions of its major version, and PTX on every later version.
        if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
            return None
    return (
        f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, but torch {torch.__version__} "
        f"has kernels only for {', '.join(architectures)}. Install a build of torch for this GPU"
    )


def choose_device(requested: str | torch.device = "auto") -> torch.device:
    if requested == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if cause := _describe_missing_kernels(torch.device("cuda")):
            warnings.warn(f"{cause}. Using the CPU.", stacklevel=1)
        return torch.device("cpu" if cause else "cuda")
    try:
        device = torch.device("cuda" if requested == "gpu" else requested)
    except RuntimeError:
        raise UserError(f"Unknown device {requested!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={requested} is unavailable: torch.cuda.device_count()={torch.cuda.device_count()}.")
    if device.type == "cuda" and (cause := _describe_missing_kernels(device)):
        raise UserError(f"{cause}, or use cpu.")
    return device


def choose_precision(requested: str, device: torch.device) -> str:
    """Resolve `auto` to bf16 where the hardware supports it. Emulated, it is slower than float32."""
    if requested != "auto":
        if requested not in DTYPES:
            raise UserError(f"Unknown precision {requested!r}. Use auto, {', '.join(DTYPES)}.")
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def enable_autocast(precision: str, device: torch.device) -> torch.autocast:
    """Return the autocast context for a resolved `precision`."""
    is_mixed = precision != "float32"
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed)
