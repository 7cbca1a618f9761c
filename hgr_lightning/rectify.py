"""Mask correction: python -m hgr_lightning.rectify model=RNET input=DIRECTORY masks=DIRECTORY output=DIRECTORY."""

from hgr_lightning.commands.app import run_hydra_app
from hgr_lightning.commands.rectify import main

if __name__ == "__main__":
    run_hydra_app("rectify", main)
