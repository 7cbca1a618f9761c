# @package _global_
# The paper's recipe, with 1/8 of the labels.
defaults:
  - override /data: atr

name: atr_semi
data:
  labeled_fraction: 0.125
