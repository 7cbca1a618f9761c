"""`ccp_semi` beside its controls, with more labels, and over n_high × alpha. It is sized for a GPU.

    python -m experiments.ccp_gpu [--rows NAME ...] [--seeds 0 1 2] [data.root=DIRECTORY] [output=DIRECTORY]

It runs as experiments.ccp does, and its results go into results/ccp_gpu.json.
"""

from typing import Any

from experiments import ccp
from experiments.tables import format_markdown_table
from hgr_lightning.commands.app import exit_on_user_error

N_HIGH, ALPHA = (2, 4, 6), (0, 0.5, 1)
SWEEP_STEPS = 500
PARSERS: ccp.Rows = {
    "supervised": ("1/8: supervised only", ccp.ROWS["supervised"][1]),
    "online_95": ("1/8: weak to strong", ccp.ROWS["online_95"][1]),
    "rectified": ("1/8: rectified (`ccp_semi`)", ()),
    "quarter": ("1/4: rectified", ("data.labeled_fraction=0.25",)),
    "half": ("1/2: rectified", ("data.labeled_fraction=0.5",)),
    "all_labels": ccp.ROWS["all_labels"],
}
SWEEP: ccp.Rows = {
    f"n_high_{n_high}_alpha_{alpha}": (
        "",
        (*ccp.RNET_ONLY, f"rnet.steps={SWEEP_STEPS}", f"rnet.n_high={n_high}", f"rnet.alpha={alpha}"),
    )
    for n_high in N_HIGH
    for alpha in ALPHA
}


def format_scores(seeds: dict[str, Any], phase: str) -> str:
    """Format the val mIoU, followed by the hidden mIoU in parentheses."""
    found = [record[phase] for record in seeds.values() if phase in record]
    val, hidden = (ccp.format_mean([scores[key] for scores in found if key in scores]) for key in ("val", "hidden"))
    return f"{val} ({hidden})" if hidden else val


def build_parsers_table(records: dict[str, Any]) -> str:
    rows = [
        [
            title,
            ", ".join(sorted(records[name])),
            *(format_scores(records[name], p) for p in ("snet", "rnet", "retrain")),
        ]
        for name, (title, _) in PARSERS.items()
        if name in records
    ]
    return format_markdown_table(["Labels and method", "Seeds", "First S-Net", "Rectified masks", "Final S-Net"], rows)


def build_sweep_table(records: dict[str, Any]) -> str:
    rows = [
        [f"n_high {n}", *(format_scores(records.get(f"n_high_{n}_alpha_{alpha}", {}), "rnet") for alpha in ALPHA)]
        for n in N_HIGH
    ]
    return format_markdown_table(["", *(f"alpha {alpha}" for alpha in ALPHA)], rows)


@exit_on_user_error()
def main() -> None:
    # `ccp_semi_cpu` differs from `ccp_semi` only in this setting.
    records = ccp.run_study("ccp_gpu", PARSERS | SWEEP, __doc__, "sized_for=gpu")
    print(build_parsers_table(records), build_sweep_table(records), sep="\n")


if __name__ == "__main__":
    main()
