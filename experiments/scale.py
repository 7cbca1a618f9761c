"""Time per image and peak memory from 5,000 to 50,000 images: python -m experiments.scale [COUNTS].

The images are links to 500 generated figures. The networks are those of `+debug=smoke`, so that what grows with
the number of images is not hidden behind a network's cost. The result goes into results/scale.json.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import yaml
from PIL import Image

from experiments.costs import measure_validation_cost, read_prediction_cost, run_command
from experiments.tables import format_markdown_table, record_result, update_page
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.imaging.labels import LIP

FILE_COUNT, MASK_COUNT = 500, 20


def _create_data_directory(root: Path, count: int) -> None:
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    (root / "labels.yaml").write_text(yaml.safe_dump({"classes": list(LIP.names)}))
    for index in range(count):
        path = root / "images" / f"{index}.jpg"
        if index >= FILE_COUNT:
            path.symlink_to(f"{MASK_COUNT + index % (FILE_COUNT - MASK_COUNT)}.jpg")
            continue
        figure = draw_figure(0, index)
        Image.fromarray(figure.image).save(path)
        if index < MASK_COUNT:
            Image.fromarray(figure.mask).save(root / "masks" / f"{index}.png")


def measure_costs(count: int, temporary_directory: Path) -> dict[str, Any]:
    data, run = temporary_directory / "data", temporary_directory / "run"
    _create_data_directory(data, count)
    arguments = (
        *("+experiment=custom_semi", "+debug=smoke", f"data.root={data}", f"output={run}", "data.limit=null"),
        *("phase=rnet", "rnet.frozen=false", "trainer.predict_batch_size=32", "wandb.mode=disabled"),
    )
    check = measure_validation_cost(run / "store" / "checks", *arguments)
    peak = run_command("run", *arguments)["peak_megabytes"]
    predict = run_command(
        "predict", f"model={run}/model", f"input={data}/images", f"output={temporary_directory}/masks", "batch_size=32"
    )
    return {
        "The data check": check,
        "Pseudo-labeling by the S-Net": {**read_prediction_cost(run, "predict"), "peak_megabytes": peak},
        "Rectifying": {**read_prediction_cost(run, "rectify"), "peak_megabytes": peak},
        "`predict`, start-up included": {**predict, "photos_per_second": count / predict["seconds"]},
    }


def _build_table(records: dict[str, Any]) -> str:
    header = ["", *(f"{int(count):,} images" for count in records)]
    costs = list(records.values())

    def format_cost(cost: dict[str, float]) -> str:
        return f"{1000 / cost['photos_per_second']:.2f} ms an image, {cost['peak_megabytes']:.0f} MB"

    return format_markdown_table(header, [[work, *(format_cost(cost[work]) for cost in costs)] for work in costs[0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[5_000, 50_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            update_page(
                "scale",
                _build_table(record_result("scale", [str(count)], measure_costs(count, Path(temporary_directory)))),
            )


if __name__ == "__main__":
    main()
