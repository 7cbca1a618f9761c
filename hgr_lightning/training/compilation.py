"""The policy for compiling a fit's network and losses with torch.compile."""

from typing import Literal

import torch

from hgr_lightning.training.modules import ParsingModule

# Compilation takes one to two minutes, and saves a few milliseconds a step.
MIN_STEPS_FOR_COMPILE = 20_000


def configure_compilation(module: ParsingModule, setting: bool | Literal["auto"], remaining_steps: int) -> None:
    """Compile `module.compute_losses` if `setting` asks for it."""
    # Without a CUDA graph, a step is bound by kernel launches or runs on a CPU, where compiling gains nothing.
    if setting == "auto" and module.use_cuda_graph and remaining_steps >= MIN_STEPS_FOR_COMPILE:
        # With trainer.compile=auto, fall back to eager mode if compilation fails.
        torch._dynamo.config.suppress_errors = True
    elif setting is not True:
        return
    module.compute_losses = torch.compile(module.compute_losses, dynamic=False)  # type: ignore[method-assign]
