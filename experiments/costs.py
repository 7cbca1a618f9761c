"""Measurement of duration, peak memory and GPU utilization."""

import multiprocessing
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hgr_lightning.commands.app import compose_config, validate_run_config
from hgr_lightning.selftraining.stage_cache import MARKER
from hgr_lightning.utils.files import read_json
from hgr_lightning.utils.threads import count_usable_cores

SAMPLE_INTERVAL_MILLISECONDS = 200


def describe_machine() -> dict[str, Any]:
    """Return the hardware and versions that a measurement depends on."""
    import torch

    from hgr_lightning.utils.hardware import choose_device, choose_precision

    device = choose_device()
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "precision": choose_precision("auto", device),
        "cores": count_usable_cores(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def measure_seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def run_command(name: str, *arguments: str, status: int = 0) -> dict[str, float]:
    """Run a command in a subprocess. Return its duration and the peak RSS of its largest process, sampled at 10 Hz."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", f"hgr_lightning.{name}", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, *(p.memory_info().rss for p in (process, *process.children(recursive=True))))
        time.sleep(0.1)
    if process.returncode != status:
        raise subprocess.CalledProcessError(process.returncode, name)
    return {"seconds": time.perf_counter() - start, "peak_megabytes": peak / 1e6}


@contextmanager
def sample_gpu_utilization(on_gpu: bool) -> Iterator[list[int]]:
    """Sample the first GPU's utilization in percent. The yielded list is filled when the block exits."""
    utilizations: list[int] = []
    if not on_gpu:
        yield utilizations
        return
    query = [
        "--id=0",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        f"--loop-ms={SAMPLE_INTERVAL_MILLISECONDS}",
    ]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE) as monitor:
        try:
            yield utilizations
        finally:
            monitor.terminate()
        utilizations.extend(map(int, monitor.communicate()[0].split()))


def compute_peak_utilization(utilizations: list[int], seconds: float) -> float:
    sample_count = round(1000 * seconds / SAMPLE_INTERVAL_MILLISECONDS)
    return float(np.convolve(utilizations, np.ones(sample_count) / sample_count).max())


def read_training_curves(run: Path, phase: str) -> list[dict[str, float]]:
    return read_json(run / "store" / read_json(run / "metrics.json")[phase]["folder"] / "curves.json")


def read_prediction_cost(run: Path, stage: str) -> dict[str, float]:
    """Of the run's largest `predict` or `rectify` stage, without starting its workers."""
    records = (read_json(marker)["record"] for marker in run.glob(f"store/{stage}-*/{MARKER}"))
    largest = max(records, key=lambda record: record["images"])
    return {"photos": largest["images"], "photos_per_second": largest["images"] / largest["seconds"]}


def _time_validation(arguments: tuple[str, ...], cache: Path) -> dict[str, float]:
    from hgr_lightning.data.formats.registry import read_catalog
    from hgr_lightning.data.history import RunHistory
    from hgr_lightning.data.preparation import prepare_data

    data, start = validate_run_config(compose_config("run", *arguments)).data, time.perf_counter()
    catalog = read_catalog(data, cache)
    split = prepare_data(catalog, data, cache, RunHistory()).split
    images = len(split.labeled) + len(split.unlabeled) + len(split.val)
    return {
        "photos": images,
        "photos_per_second": images / (time.perf_counter() - start),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "photos_per_second_cached": images / measure_seconds(lambda: prepare_data(catalog, data, cache, RunHistory())),
    }


def measure_validation_cost(cache: Path, *arguments: str) -> dict[str, float]:
    """Measure the discovery and validation of the files of the run that `arguments` describe."""
    # A spawned process would inherit this one's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_time_validation, arguments, cache).result()
