# @package _global_
# CE2P alone, with every label.
defaults:
  - override /data: lip

name: lip_supervised
phase: snet
