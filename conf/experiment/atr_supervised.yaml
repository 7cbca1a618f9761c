# @package _global_
# CE2P alone, with every label.
defaults:
  - override /data: atr

name: atr_supervised
phase: snet
