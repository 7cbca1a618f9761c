# @package _global_
# With every label, the R-Net's own output with neither module, each, and both. Always a sweep.
defaults:
  - override /data: lip

name: lip_ablation
phase: rnet

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rnet.gsm: false,true
      rnet.lcm: false,true
