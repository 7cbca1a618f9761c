"""The LightningModules, losses, callbacks and checkpoints."""
