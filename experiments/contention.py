"""OpenMP's spin count on an idle and on a busy CPU: python -m experiments.contention [SPIN_COUNTS].

A busy CPU also runs one process with an infinite loop for every two cores. The result goes into
results/contention.json.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from experiments.costs import measure_seconds, read_training_curves, run_command
from experiments.tables import format_markdown_table, record_result, update_page
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.utils.threads import OPENMP_SPIN_COUNT, count_usable_cores

BATCH_SIZE, WARMUP_COUNT, IMAGE_COUNT, ROUND_COUNT = 8, 3, 23, 3
NETWORK_OVERRIDES = {
    "The demo's S-Net": ("snet.steps=28",),
    "ResNet-18": ("snet.steps=10", "snet.encoder=resnet18", "snet.size=[288,192]", "snet.width=64"),
}


@contextmanager
def run_busy_processes(process_count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(process_count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def _time_parser(model: Path) -> float:
    from hgr_lightning import Parser

    parse_image = partial(Parser.from_pretrained(model, device="cpu"), draw_figure(0, 0).image)
    return statistics.median([measure_seconds(parse_image) for _ in range(IMAGE_COUNT)][WARMUP_COUNT:])


def measure_network(overrides: tuple[str, ...]) -> dict[str, float]:
    """Return the median seconds of a training step of `run`, and of one image through `Parser`."""
    with tempfile.TemporaryDirectory() as run:
        run_command(
            *("run", "+experiment=demo", "phase=snet", f"output={run}", "data.limit=16", "drafts=0", *overrides),
            *(f"trainer.batch_size={BATCH_SIZE}", "trainer.log_every=1", "trainer.validations=0"),
            *("trainer.accelerator=cpu", "wandb.mode=disabled"),
        )
        rates = [row["train/photos_per_second"] for row in read_training_curves(Path(run), "snet")]
        # libgomp reads its environment once, so each measurement needs a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            image_seconds = pool.submit(_time_parser, Path(run) / "model").result()
    return {"step": BATCH_SIZE / statistics.median(rates[WARMUP_COUNT:]), "image": image_seconds}


def _build_table(records: dict[str, Any]) -> str:
    header = ["Milliseconds, idle / busy", *(f"{int(spin_count):,} spins" for spin_count in records)]

    def format_cell(rounds: dict[str, Any], network: str, unit: str) -> str:
        medians = (statistics.median(row[load][network][unit] for row in rounds.values()) for load in ("idle", "busy"))
        return " / ".join(f"{1000 * seconds:,.0f}" for seconds in medians)

    rows = [
        [f"{network}: {title}", *(format_cell(rounds, network, unit) for rounds in records.values())]
        for network in NETWORK_OVERRIDES
        for unit, title in (("step", "a training step"), ("image", "one image"))
    ]
    return format_markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spin_counts", nargs="*", type=int, default=[300_000, OPENMP_SPIN_COUNT])
    for round_index, spin_count in product(range(ROUND_COUNT), parser.parse_args().spin_counts):
        os.environ["GOMP_SPINCOUNT"] = str(spin_count)
        by_load = {}
        for load, process_count in (("idle", 0), ("busy", max(1, count_usable_cores() // 2))):
            with run_busy_processes(process_count):
                by_load[load] = {name: measure_network(overrides) for name, overrides in NETWORK_OVERRIDES.items()}
        records = record_result("contention", [str(spin_count), str(round_index)], by_load)
        update_page("contention", _build_table(records))


if __name__ == "__main__":
    main()
