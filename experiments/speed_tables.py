"""Generates the speed tables of docs/results.md from the benchmark's results: python -m experiments.speed_tables."""

from typing import Any

from experiments.tables import RESULTS, format_markdown_table, update_page
from hgr_lightning.utils.files import read_json

BENCHMARKS = {"With bf16": RESULTS / "bench.json", "Without bf16": RESULTS / "without_bf16" / "bench.json"}


def build_ratio_table(benchmarks: dict[str, dict[str, Any]]) -> str:
    rows = [
        [
            machine,
            task,
            *(f"{result['photos_per_second'][side]:.2f}" for side in ("baseline", "product")),
            f"{result['ratio']:.1f}",
        ]
        for machine, benchmark in benchmarks.items()
        for task, result in (("Training", benchmark["train"]), ("Prediction, JPEG to PNG", benchmark["predict"]))
    ]
    return format_markdown_table(["CPU", "Images a second", "Baseline", "hgr_lightning", "Ratio"], rows)


def build_cost_table(benchmark: dict[str, Any]) -> str:
    def format_memory(*costs: dict[str, float]) -> str:
        return "; ".join(f"{cost['peak_megabytes'] / 1000:.1f} GB" for cost in costs)

    train, rnet, evaluate, check = (benchmark[name] for name in ("train", "rnet", "evaluate", "data_check"))
    one_image, command = benchmark["one_photo"], benchmark["one_photo"]["predict_command"]
    rates = {name: f"{rnet[name]['photos_per_second']:.1f}" for name in ("train", "pseudo_label", "rectify")}
    rows = [
        [
            "Starting, saving and scoring the S-Net",
            f"{train['start_up_saving_and_scoring_seconds']:.0f} s",
            format_memory(train),
        ],
        ["Training the paper's R-Net", f"{rates['train']} images/s", format_memory(rnet)],
        ["Pseudo-labeling; rectifying", f"{rates['pseudo_label']}; {rates['rectify']} images/s", "Within that"],
        [
            f"`evaluate` on {evaluate['photos']} images: a model; a directory of masks",
            f"{evaluate['model']['seconds']:.1f} s; {evaluate['predictions']['seconds']:.1f} s, with startup",
            format_memory(evaluate["model"], evaluate["predictions"]),
        ],
        [
            "The data check; again, from its cache",
            f"{check['photos_per_second']:,.0f}; {check['photos_per_second_cached']:,.0f} images/s",
            format_memory(check),
        ],
        ["The training loader", f"{benchmark['loader']['photos_per_second_per_core']:.0f} images/s on each core", ""],
        [
            "One image: `Parser`; the `predict` command",
            f"{one_image['parser_seconds']:.2f} s; {command['seconds']:.1f} s, with startup",
            format_memory(command),
        ],
        [
            "`--help`; an invalid setting",
            f"{benchmark['help']['seconds']:.1f} s; {benchmark['mistake']['seconds']:.1f} s",
            "",
        ],
    ]
    return format_markdown_table(["Other work", "Speed", "Peak memory"], rows)


def main() -> None:
    benchmarks = {machine: read_json(path) for machine, path in BENCHMARKS.items()}
    update_page("ratios", build_ratio_table(benchmarks))
    update_page("costs", build_cost_table(benchmarks["Without bf16"]))


if __name__ == "__main__":
    main()
