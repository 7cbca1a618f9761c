"""Does the R-Net mend left and right? python -m experiments.sides SET [data.root=DIRECTORY] [OVERRIDES]

In each held-out ground-truth mask, each pair whose two sides both show is swapped in turn. The R-Net is compared with
the rule "the person's left is on the image's right". The result goes into results/sides.json.
"""

import argparse
from collections import Counter
from typing import Any

import numpy as np

from experiments.tables import format_markdown_table, record_result, update_page
from hgr_lightning.commands.app import compose_config, exit_on_user_error, validate_run_config
from hgr_lightning.data.mask_corruption import swap_pairs
from hgr_lightning.evaluation.metrics import MetricAccumulator, count_confusion
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.labels import LabelSet

# The S-Net only supplies the R-Net's training masks here.
ON_IMAGES = ("sized_for=cpu", "snet.size=[288,192]", "rnet.size=[336,224]", "snet.steps=150", "rnet.steps=400")
ON_FIGURES = ("snet.steps=150", "rnet.steps=1000", "rnet.mask_dropout=0.5", "rnet.mask_errors=2")
SETS = {
    "figures": ("Synthetic figures", ("+experiment=demo", "data.labeled_fraction=1", *ON_FIGURES)),
    "lip": ("LIP images", ("+experiment=lip_best", "data.labeled_fraction=1", *ON_IMAGES)),
    "atr": ("ATR images", ("+experiment=atr_best", "data.labeled_fraction=0.65", *ON_IMAGES)),
}


def has_correct_laterality(mask: np.ndarray, ground_truth: np.ndarray, left: int, right: int) -> bool:
    """Return whether more of the pair's pixels are predicted as their own side than as the other."""
    pair = (ground_truth == left) | (ground_truth == right)
    return bool((mask[pair] == ground_truth[pair]).sum() > (mask[pair] == left + right - ground_truth[pair]).sum())


def list_visible_pairs(ground_truth: np.ndarray, labels: LabelSet) -> list[tuple[int, int]]:
    pairs = [(left, int(labels.flip_lookup_table[left])) for left, name in enumerate(labels.names) if "left" in name]
    return [pair for pair in pairs if np.isin(pair, ground_truth).all()]


def run_study(name: str, overrides: list[str]) -> dict[str, Any]:
    from hgr_lightning import Rectifier
    from hgr_lightning.selftraining.runner import run_self_training

    arguments = (f"output=outputs/sides/{name}", "phase=rnet", "data.unlabeled=[hidden]", "trainer.validations=0")
    settings = validate_run_config(compose_config("run", *SETS[name][1], *arguments, *overrides))
    data = run_self_training(settings, settings.output).result.data
    rectifier = Rectifier.from_pretrained(settings.output / "rectifier")
    labels, held_out = rectifier.labels, [*data.split.val, *data.split.hidden]
    views: dict[str, Counter[str]] = {"front": Counter(), "back": Counter()}
    accumulator = MetricAccumulator(labels)
    for sample in held_out:
        image, ground_truth = read_image(sample.image), data.mask_reader(sample)
        from_correct_mask = rectifier(image, ground_truth)
        accumulator.add(count_confusion(ground_truth, from_correct_mask, len(labels)))
        counts = views["front" if (ground_truth == labels.names.index("face")).any() else "back"]
        for left, right in list_visible_pairs(ground_truth, labels):
            counts["pairs"] += 1
            counts["rule"] += int(
                np.nonzero(ground_truth == left)[1].mean() > np.nonzero(ground_truth == right)[1].mean()
            )
            counts["restored"] += has_correct_laterality(
                rectifier(image, swap_pairs(ground_truth, [left], labels)), ground_truth, left, right
            )
            counts["harmed"] += not has_correct_laterality(from_correct_mask, ground_truth, left, right)
    return {
        "labelled": len(data.split.labeled),
        "held_out": len(held_out),
        "views": views,
        "miou_from_true_masks": accumulator.to_dict()["miou"],
    }


def _build_table(records: dict[str, Any]) -> str:
    rows = []
    for name, (title, _) in SETS.items():
        for view, counts in records.get(name, {}).get("views", {}).items():
            record, pairs = records[name], counts.get("pairs", 0)
            fractions = [f"{counts[key] / pairs:.0%}" if pairs else "" for key in ("rule", "restored", "harmed")]
            description = [
                f"{title}: {record['labelled']} / {record['held_out']}",
                f"{record['miou_from_true_masks']:.1f}",
            ]
            rows.append([*(description if view == "front" else ["", ""]), view, str(pairs), *fractions])
    header = ["Set: labeled / held out", "mIoU from ground-truth masks", "View", "Pairs", "Rule", "R-Net", "Harmed"]
    return format_markdown_table(header, rows)


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    update_page(
        "sides", _build_table(record_result("sides", [arguments.set], run_study(arguments.set, arguments.overrides)))
    )


if __name__ == "__main__":
    main()
