"""Self-training: python -m hgr_lightning.run +experiment=NAME data.root=DIRECTORY."""

from hgr_lightning.commands.app import run_hydra_app
from hgr_lightning.commands.run import main

if __name__ == "__main__":
    run_hydra_app("run", main)
