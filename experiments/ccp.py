"""Which part of the strong recipe earns its gain, on CCP with 1/8 of the labels.

    python -m experiments.ccp [--rows NAME ...] [--seeds 0 1 2] [data.root=DIRECTORY] [output=DIRECTORY]

Rows share their steps, and a stopped study resumes. Each result goes into results/ccp.json as it arrives,
and the tables of docs/results.md are made again from that file.
"""

import argparse
from typing import Any

import numpy as np
from scipy import stats

from experiments.tables import RESULTS, format_markdown_table, record_result, update_page
from hgr_lightning.commands.app import compose_config, exit_on_user_error, validate_run_config
from hgr_lightning.utils.files import read_json

RNET_ONLY = ("phase=rnet", "data.unlabeled=[hidden]")
NO_GRAPHS = ("rnet.gsm=false", "rnet.lcm=false")
PAPER_RNET = (
    *("rnet.encoder=${snet.encoder}", "rnet.output_stride=${snet.output_stride}", "rnet.size=${snet.size}"),
    *("rnet.frozen=false", "rnet.views=null", "rnet.encoder_lr_scale=${snet.encoder_lr_scale}"),
    *("rnet.nodes=channels", "rnet.mask_dropout=0", "rnet.mask_errors=0"),
    "rnet.training_mask_scale=1",
)
THRESHOLDS = {"online_95": 0.95, "online_70": 0.7}
Rows = dict[str, tuple[str, tuple[str, ...]]]
ROWS: Rows = {
    "strong": ("The strong R-Net", RNET_ONLY),
    "zoomed": ("run at 1.25 times its size", (*RNET_ONLY, "rnet.pseudo_labels.scales=[1.25]")),
    "no_gsm": ("without GSM", (*RNET_ONLY, "rnet.gsm=false")),
    "no_lcm": ("without LCM", (*RNET_ONLY, "rnet.lcm=false")),
    "no_graphs": ("without both", (*RNET_ONLY, *NO_GRAPHS)),
    "blank": ("with its mask blanked", (*RNET_ONLY, "rnet.reads_mask=false")),
    "teacher": ("with no mask and no graphs: a plain teacher", (*RNET_ONLY, *NO_GRAPHS, "rnet.reads_mask=false")),
    "paper": ("The paper's R-Net, on the S-Net's encoder", (*RNET_ONLY, *PAPER_RNET)),
    "supervised": ("Supervised only", ("retrain.masks=none",)),
    "raw": ("Retrained on raw masks", ("retrain.masks=raw",)),
    **{name: (f"Weak to strong, threshold {threshold}", ("phase=snet",)) for name, threshold in THRESHOLDS.items()},
    "all_labels": ("All 717 labels", ("retrain.masks=none", "data.labeled_fraction=1", "snet.steps=${snet.min_steps}")),
    "rectified": ("Retrained on rectified masks (`ccp_semi_cpu`)", ()),
}


def run_row(name: str, seed: int, overrides: list[str], rows: Rows = ROWS) -> dict[str, Any]:
    """Run one row of a study, and return each phase's step count and its val and hidden mIoU."""
    from experiments.weak_to_strong import train_weak_to_strong
    from hgr_lightning.selftraining.orchestrator import NO_TTA
    from hgr_lightning.selftraining.runner import run_self_training

    arguments = ("+experiment=ccp_semi_cpu", "output=outputs/ccp_study", "rnet.cache_gb=30", "trainer.validations=0")
    settings = validate_run_config(compose_config("run", *arguments, *rows[name][1], f"seed={seed}", *overrides))
    result, stages = run_self_training(settings, settings.output / "rows" / f"{name}-{seed}")
    parsers = {phase: phase_result.training for phase, phase_result in result.phases.items() if phase != "rnet"}
    if name in THRESHOLDS:
        parsers["retrain"] = train_weak_to_strong(stages, parsers["snet"], THRESHOLDS[name])
    splits = {key: samples for key in ("val", "hidden") if (samples := getattr(result.data.split, key))}
    record: dict[str, Any] = {}
    for phase, training in parsers.items():
        record[phase] = {"steps": training.record["steps"]}
        for key, samples in splits.items():
            record[phase][key] = stages.score_masks(stages.predict_masks(training, samples, NO_TTA), samples)["miou"]
    if rnet := result.phases.get("rnet"):
        hidden = rnet.pseudo_label_metrics["rectified"]["miou"]
        record["rnet"] = {"steps": rnet.training.record["steps"], "val": rnet.metrics["miou"], "hidden": hidden}
    return record


def format_mean(values: list[float], sign: str = "") -> str:
    if len(values) < 2:
        return f"{values[0]:{sign}.1f}" if values else ""
    return f"{np.mean(values):{sign}.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def build_table(records: dict[str, Any], phase: str, base: str) -> str:
    """Tabulate each row's scores, and its paired differences from the `base` row on the same seeds."""
    # A seed's first S-Net can differ between machines. The control's is applied last, so the table shows it.
    names = sorted(records.keys() - {"all_labels"}, key=lambda name: (name == base, name))
    rows = {"The first S-Net": {seed: record["snet"] for name in names for seed, record in records[name].items()}}
    for name, (title, overrides) in ROWS.items():
        if name in records and (RNET_ONLY[0] in overrides) == (phase == "rnet"):
            rows[title] = {seed: record[phase] for seed, record in records[name].items()}
    control = rows.get(ROWS[base][0], {})

    def build_cells(title: str, row: dict[str, Any]) -> list[str]:
        by_set = {key: {seed: r[key] for seed, r in row.items() if key in r} for key in ("val", "hidden")}
        scores = [format_mean(list(values.values())) for values in by_set.values()]
        differences = [
            format_mean(
                [values[seed] - control[seed][key] for seed in values if seed in control and row is not control], "+"
            )
            for key, values in by_set.items()
        ]
        return [title, ", ".join(sorted(row)), str(next(iter(row.values()))["steps"]), *scores, *differences]

    header = ["", "Seeds", "Steps", "Val", "Hidden", "Val, paired", "Hidden, paired"]
    return format_markdown_table(header, [build_cells(title, row) for title, row in rows.items()])


def run_study(study: str, rows: Rows, description: str | None, *overrides: str) -> dict[str, Any]:
    """Run the rows that the command line names, and return all recorded results of the study."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rows", nargs="*", choices=rows, default=list(rows), help="with none, only the tables")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.rows:
            record_result(study, [name, str(seed)], run_row(name, seed, [*overrides, *arguments.overrides], rows))
    return read_json(RESULTS / f"{study}.json")


@exit_on_user_error()
def main() -> None:
    records = run_study("ccp", ROWS, __doc__)
    update_page("rnets", build_table(records, "rnet", "strong"))
    update_page("snets", build_table(records, "retrain", "supervised"))


if __name__ == "__main__":
    main()
