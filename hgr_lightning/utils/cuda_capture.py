"""CUDA graph capture, shared by training and inference."""

from collections.abc import Callable
from typing import Any

import torch

# cuDNN selects its algorithms and torch.compile builds its kernels in the first calls, which cannot be captured.
WARMUP_ITERATIONS = 2


def capture_graph[Result](
    function: Callable[[], Result], *, before_capture: Callable[[], Any] = lambda: None, memory_pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Warm `function` up and capture it. Each replay of the graph overwrites the returned tensors."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_ITERATIONS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    before_capture()
    # Other threads continue to pin memory and to wait for events during the capture.
    with torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
        return graph, function()
