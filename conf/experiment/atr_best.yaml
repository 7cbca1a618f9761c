# @package _global_
# The strong recipe, with 1/8 of the labels.
defaults:
  - /method/strong
  - override /data: atr

name: atr_best
data:
  labeled_fraction: 0.125
snet:
  size: [448, 448]
rnet:
  size: ${snet.size}
