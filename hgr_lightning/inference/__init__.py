"""Inference with trained networks. Nothing here imports Lightning or Hydra."""
