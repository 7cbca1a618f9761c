"""Plain nn.Modules and their serialization. Nothing here imports Lightning or Hydra."""
