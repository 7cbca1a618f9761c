# @package _global_
# Small untrained networks on generated figures: no data, GPU, account or download.
defaults:
  - override /data: figures
  - override /recipe@snet: adamw
  - override /recipe@rnet: adamw
  - override /recipe@retrain: adamw

name: demo
pretrained: false
drafts: 20
data:
  labeled_fraction: 0.125
snet:
  encoder: resnet10t
  width: 48
  output_stride: 32
  size: [144, 96]
  steps: 300
  lr: 0.006
  encoder_lr_scale: 0.5
rnet:
  encoder: resnet10t
  width: 32
  output_stride: 32
  nodes: parts
  mask_dropout: 0.25
  mask_errors: 0.5
  steps: 250
  lr: ${snet.lr}
  encoder_lr_scale: ${snet.encoder_lr_scale}
retrain:
  start: snet
  labeled_share: 0.5
  steps: 300
  lr: 0.004
  encoder_lr_scale: ${snet.encoder_lr_scale}
trainer:
  batch_size: 8
  validations: 3
wandb:
  mode: offline
