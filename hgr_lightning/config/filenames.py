"""The names of stored files that several layers use."""

# In a model directory.
CONFIG, WEIGHTS, CARD, TRAINING_RECORD = "config.json", "model.safetensors", "README.md", "training_images.json"
# In a stage directory. The checkpoint is deleted when the stage is complete.
CHECKPOINT, CURVES, RANKING = "checkpoint.pt", "curves.json", "ranking.json"
# In an output directory.
METRICS = "metrics.json"
