"""The paper's studies, each one sweep: python -m experiments.paper STUDY data.root=DIRECTORY [OVERRIDES]."""

import argparse
import os
import sys

FRACTIONS = "data.labeled_fraction=0.125,0.25,0.5,1"
STUDIES = {
    "lip_fractions": ["+experiment=lip_semi", FRACTIONS],
    "atr_fractions": ["+experiment=atr_semi", FRACTIONS],
    "modules": ["+experiment=lip_ablation"],
    "graph": ["+experiment=lip_semi", "phase=rnet", "rnet.n_high=2,4,6,8", "rnet.alpha=0,0.25,0.5,1"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("overrides", nargs="*", help="as for hgr_lightning.run; they replace the study's own")
    arguments = parser.parse_args()
    sweep = [sys.executable, "-m", "hgr_lightning.run", "-m", *STUDIES[arguments.study], *arguments.overrides]
    os.execv(sys.executable, sweep)


if __name__ == "__main__":
    main()
