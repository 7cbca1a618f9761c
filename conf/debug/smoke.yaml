# @package _global_
# Any experiment, reduced to a tiny untrained encoder, a few steps and a few images.
output: outputs/${name}_smoke
pretrained: false
data:
  limit: 6
snet:
  encoder: test_resnet
  width: 16
  size: [64, 64]
  steps: 4
rnet:
  encoder: test_resnet
  width: 16
  size: ${snet.size}
  node_size: 8
  grid: 4
  steps: 4
retrain:
  steps: 4
trainer:
  batch_size: 2
  predict_batch_size: 2
  log_every: 2
  validations: 1
wandb:
  mode: offline
