"""ONNX export: python -m hgr_lightning.export model=MODEL output=model.onnx."""

from hgr_lightning.commands.app import run_hydra_app
from hgr_lightning.commands.export import main

if __name__ == "__main__":
    run_hydra_app("export", main)
