"""Prediction: python -m hgr_lightning.predict model=MODEL input=IMAGE_OR_DIRECTORY output=DIRECTORY."""

from hgr_lightning.commands.app import run_hydra_app
from hgr_lightning.commands.predict import main

if __name__ == "__main__":
    run_hydra_app("predict", main)
