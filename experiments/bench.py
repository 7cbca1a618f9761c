"""Benchmark against the reference implementation: make bench OUTPUT=DIRECTORY DATA=CCP_ROOT.

Both run CE2P on a ResNet-101 at 384×384, with the same images, batch size and thread count.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import torch

from experiments import baseline
from experiments.costs import (
    compute_peak_utilization,
    describe_machine,
    measure_seconds,
    measure_validation_cost,
    read_prediction_cost,
    read_training_curves,
    run_command,
    sample_gpu_utilization,
)
from hgr_lightning import Parser
from hgr_lightning.commands import predict
from hgr_lightning.commands.app import compose_config, validate_run_config
from hgr_lightning.config.settings import SNetArchitecture
from hgr_lightning.data.datasets import TrainDataset
from hgr_lightning.data.formats.ccp import read_ccp
from hgr_lightning.data.loading import resolve_num_workers
from hgr_lightning.data.splits import create_run_split
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.data.transforms import Augmentation
from hgr_lightning.models.serialization import create_model, load_model
from hgr_lightning.utils.files import read_json, write_json
from hgr_lightning.utils.hardware import choose_device
from hgr_lightning.utils.threads import count_usable_cores

DEVICE = choose_device()
ON_GPU = DEVICE.type == "cuda"
BATCH_SIZE, WARMUP_STEPS, STEP_COUNT, IMAGE_COUNT = (10, 40, 340, 800) if ON_GPU else (4, 5, 10, 24)
# Logging synchronizes with a GPU, so there the steps are timed over the default logging interval.
LOG_EVERY = 20 if ON_GPU else 1
LIMIT = IMAGE_COUNT if ON_GPU else 2 * BATCH_SIZE
LOADER_IMAGE_COUNT = 300
PREDICTED_IMAGE_COUNT = 5_000 if ON_GPU else IMAGE_COUNT


def compare_throughput(product: float, reference: float, **raw: Any) -> dict[str, Any]:
    return {"ratio": product / reference, "photos_per_second": {"product": product, "baseline": reference}, **raw}


def read_step_seconds(run: Path, phase: str) -> list[float]:
    curves = read_training_curves(run, phase)
    return [BATCH_SIZE / row["train/photos_per_second"] for row in curves for _ in range(LOG_EVERY)]


def compute_throughput(seconds: list[float]) -> float:
    return BATCH_SIZE / statistics.median(seconds[WARMUP_STEPS:])


def build_run_overrides(data: Path, run: Path) -> list[str]:
    return [
        *("+experiment=lip_semi", "data=ccp", f"data.root={data}", f"output={run}", "pretrained=false"),
        *(
            f"trainer.batch_size={BATCH_SIZE}",
            f"snet.steps={STEP_COUNT}",
            f"rnet.steps={STEP_COUNT}",
            f"data.limit={LIMIT}",
        ),
        *(f"trainer.log_every={LOG_EVERY}", "trainer.validations=0", "trainer.checkpoint_seconds=1e9"),
        *("trainer.compile=false", "wandb.mode=disabled"),
    ]


def build_train_dataset(arguments: list[str]) -> TrainDataset:
    settings = validate_run_config(compose_config("run", *arguments))
    assert settings.data.root
    catalog = read_ccp(settings.data.root)
    augmentation = Augmentation(catalog.labels, settings.snet.size, settings.snet.zoom, settings.snet.color)
    labeled = TrainingData(catalog.mask_reader, create_run_split(catalog, settings.data).labeled)
    return TrainDataset(labeled, augmentation, settings.seed)


def time_baseline_steps(arguments: list[str]) -> list[float]:
    settings, examples = validate_run_config(compose_config("run", *arguments)), build_train_dataset(arguments)
    model = create_model(
        "snet", settings.snet.select_fields(SNetArchitecture), examples.data.mask_reader.labels, settings.snet.size
    )
    return baseline.time_training_steps(
        model, examples, BATCH_SIZE, STEP_COUNT, str(DEVICE), resolve_num_workers("auto", DEVICE.type)
    )


def bench_train(arguments: list[str], run: Path, reference: list[float]) -> dict[str, Any]:
    with sample_gpu_utilization(ON_GPU) as utilizations:
        cost = run_command("run", *arguments, f"output={run}", "phase=snet")
    product = read_step_seconds(run, "snet")
    return compare_throughput(
        compute_throughput(product),
        compute_throughput(reference),
        step_seconds={"product": product[::LOG_EVERY], "baseline": reference},
        warm_up_seconds={"product": sum(product[:WARMUP_STEPS]), "baseline": sum(reference[:WARMUP_STEPS])},
        start_up_saving_and_scoring_seconds=cost["seconds"] - sum(product),
        peak_megabytes=cost["peak_megabytes"],
        gpu_busy_percent=compute_peak_utilization(utilizations, sum(product[WARMUP_STEPS:])) if ON_GPU else None,
    )


def bench_rnet(arguments: list[str], run: Path) -> dict[str, Any]:
    cost, seconds = run_command("run", *arguments, "phase=rnet"), read_step_seconds(run, "rnet")
    return {
        "train": {"photos_per_second": compute_throughput(seconds), "step_seconds": seconds},
        "pseudo_label": read_prediction_cost(run, "predict"),
        "rectify": read_prediction_cost(run, "rectify"),
        "peak_megabytes": cost["peak_megabytes"],
    }


def bench_loader(arguments: list[str]) -> dict[str, Any]:
    """Measure single-threaded loading and augmentation, as in one DataLoader worker."""
    examples, threads = build_train_dataset(arguments), cv2.getNumThreads()
    cv2.setNumThreads(0)
    seconds = measure_seconds(lambda: [examples[number] for number in range(LOADER_IMAGE_COUNT)])
    cv2.setNumThreads(threads)
    return {"photos_per_second_per_core": LOADER_IMAGE_COUNT / seconds}


def bench_evaluate(model: Path, data: Path, output: Path) -> dict[str, Any]:
    arguments = ("data=ccp", f"data.root={data}", f"data.limit={IMAGE_COUNT}", f"output={output}")
    return {
        "model": run_command("evaluate", f"model={model}", *arguments),
        "predictions": run_command("evaluate", f"predictions={output}/predictions", *arguments),
        "photos": read_json(output / "metrics.json")["photos"],
    }


def bench_two_ranks(arguments: list[str], run: Path) -> dict[str, Any]:
    """Time two ranks with and without SyncBatchNorm. With a single GPU, they share it and communicate over gloo."""
    backend = "auto" if torch.cuda.device_count() > 1 else "gloo"
    overrides = ("phase=snet", "trainer.devices=2", f"trainer.backend={backend}", f"snet.steps={WARMUP_STEPS + 20}")
    rates = {}
    for name, sync_batchnorm in (("local_batchnorm", False), ("sync_batchnorm", True)):
        run_command("run", *arguments, *overrides, f"output={run / name}", f"trainer.sync_batchnorm={sync_batchnorm}")
        rates[name] = compute_throughput(read_step_seconds(run / name, "snet"))
    return {"backend": backend, "photos_per_second": rates}


def _link_images(directory: Path, image_paths: list[Path], count: int) -> Path:
    directory.mkdir()
    for index, image_path in enumerate(islice(cycle(image_paths), count)):
        (directory / f"{index}{image_path.suffix}").symlink_to(image_path)
    return directory


def bench_predict(model: Path, image_paths: list[Path], temporary_directory: Path) -> dict[str, Any]:
    """Time one batch and then many images on each side. The difference excludes loading the model."""

    def run_product(directory: Path, *options: str) -> None:
        overrides = (f"model={model}", f"input={directory}", f"output={directory}-out", f"batch_size={BATCH_SIZE}")
        predict.main(compose_config("predict", *overrides, *options))

    def run_baseline(directory: Path) -> None:
        baseline.predict_files(
            load_model(model, "snet"), sorted(directory.iterdir()), temporary_directory, BATCH_SIZE, str(DEVICE)
        )

    sides: dict[str, Callable[[Path], None]] = {"product": run_product, "baseline": run_baseline}
    if ON_GPU:
        options = ("cuda_graph=true", f"workers={max(1, count_usable_cores() * 3 // 4)}")
        sides["graph_and_workers"] = lambda directory: run_product(directory, *options)
    counts = {side: IMAGE_COUNT if side == "baseline" else PREDICTED_IMAGE_COUNT for side in sides}
    seconds, rates = {}, {}
    for side, run_side in sides.items():
        # The first directory only warms the side up.
        sizes = enumerate((BATCH_SIZE, BATCH_SIZE, BATCH_SIZE + counts[side]))
        directories = [
            _link_images(temporary_directory / f"{side}-{index}", image_paths, size) for index, size in sizes
        ]
        seconds[side] = [measure_seconds(partial(run_side, directory)) for directory in directories]
        rates[side] = counts[side] / (seconds[side][2] - seconds[side][1])
    return compare_throughput(rates["product"], rates["baseline"], images=counts, seconds=seconds, rates=rates)


def bench_one_image(model: Path, images: list[Path], temporary_directory: Path) -> dict[str, Any]:
    cost = run_command("predict", f"model={model}", f"input={images[0]}", f"output={temporary_directory}/one")
    parser = Parser.from_pretrained(model)
    seconds = [measure_seconds(partial(parser, image)) for image in images[:12]]
    return {"predict_command": cost, "parser_seconds": statistics.median(seconds[5:]), "raw": seconds}


def run_benchmarks(data: Path, temporary_directory: Path) -> Iterator[tuple[str, Any]]:
    """Yield each benchmark's name and result as soon as it is measured."""
    image_paths = [Path(sample.image) for sample in read_ccp(data).extra]
    run = temporary_directory / "run"
    overrides = build_run_overrides(data, run)
    yield "machine", describe_machine()
    yield "batch_size", BATCH_SIZE
    reference = time_baseline_steps(overrides)
    yield "train", bench_train(overrides, run, reference)
    yield "predict", bench_predict(run / "model", image_paths, temporary_directory)
    if ON_GPU:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(temporary_directory / "kernels")
        for name, override in (
            ("train_compiled", "trainer.compile=true"),
            ("train_float16", "trainer.precision=float16"),
        ):
            yield name, bench_train([*overrides, override], temporary_directory / name, reference)
        yield "two_ranks", bench_two_ranks(overrides, temporary_directory / "two_ranks")
    yield "one_photo", bench_one_image(run / "model", image_paths, temporary_directory)
    yield "loader", bench_loader(overrides)
    yield "rnet", bench_rnet(overrides, run)
    yield "evaluate", bench_evaluate(run / "model", data, temporary_directory / "scores")
    yield "data_check", measure_validation_cost(temporary_directory / "checks", *overrides, "data.limit=null")
    yield "help", run_command("run", "--help")
    yield "mistake", run_command("run", "+experiment=demo", "rnet.n_high=1", status=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("data", type=Path, help="CCP's root")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, result in run_benchmarks(arguments.data.absolute(), Path(temporary_directory)):
            results[name] = result
            write_json(arguments.output / "bench.json", results)
            if isinstance(result, dict) and "ratio" in result:
                print(f"{name}: {result['ratio']:.2f} times as fast as the baseline", flush=True)


if __name__ == "__main__":
    main()
