# @package _global_
# The paper's recipe, with 1/8 of the labels.
defaults:
  - override /data: lip

name: lip_semi
data:
  labeled_fraction: 0.125
