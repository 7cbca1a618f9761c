# For short schedules and few masks.
defaults:
  - paper
  - _self_

optimizer: adamw
lr: 0.002
encoder_lr_scale: 0.25
weight_decay: 0.05
warmup: 0.05
dice: 1.0
balance: 0.3
loss_stride: 2  # With a small network, losses over every pixel are a third of a step
zoom: [0.8, 1.3]
color: 0.4
