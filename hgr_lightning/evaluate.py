"""Scoring: python -m hgr_lightning.evaluate model=MODEL (or predictions=DIRECTORY) data=lip data.root=... output=..."""

from hgr_lightning.commands.app import run_hydra_app
from hgr_lightning.commands.evaluate import main

if __name__ == "__main__":
    run_hydra_app("evaluate", main)
