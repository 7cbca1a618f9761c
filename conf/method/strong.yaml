# @package _global_
# The recipe for few masks: an R-Net on DINOv2-B, a stronger encoder than the S-Net's.
# `sized_for` selects one value of each gpu_or_cpu pair.
defaults:
  - override /recipe@snet: adamw
  - override /recipe@rnet: adamw
  - override /recipe@retrain: adamw

trainer:
  batch_size: ${gpu_or_cpu:16,8}
  validations: ${gpu_or_cpu:4,2}

snet:
  encoder: ${gpu_or_cpu:vit_small_patch14_dinov2.lvd142m,resnet18.a1_in1k}
  width: ${gpu_or_cpu:128,64}
  output_stride: ${gpu_or_cpu:16,32}
  size: ${gpu_or_cpu:[448,294],[288,192]}
  lr: ${gpu_or_cpu:0.001,0.002}
  encoder_lr_scale: ${gpu_or_cpu:0.03,0.25}
  epochs: 50
  min_steps: ${gpu_or_cpu:1000,600}
  max_steps: ${gpu_or_cpu:60000,6000}

rnet:
  encoder: vit_base_patch14_dinov2.lvd142m
  frozen: ${gpu_or_cpu:false,true}
  views: ${gpu_or_cpu:null,6}
  cache_gb: 8
  width: ${gpu_or_cpu:128,64}
  size: [448, 294]
  lr: ${gpu_or_cpu:0.001,0.002}
  encoder_lr_scale: 0.02
  nodes: parts
  mask_dropout: 0.5
  mask_errors: 2
  training_mask_scale: 0.65
  epochs: 40
  min_steps: ${gpu_or_cpu:1000,600}
  max_steps: ${gpu_or_cpu:60000,1500}

retrain:
  start: snet
  labeled_share: 0.25
  lr: ${snet.lr}
  encoder_lr_scale: ${snet.encoder_lr_scale}
  epochs: ${gpu_or_cpu:30,8}
  min_steps: ${gpu_or_cpu:2000,2000}
  max_steps: ${gpu_or_cpu:100000,12000}
