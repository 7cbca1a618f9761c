# @package _global_
# The strong recipe on CCP, with 1/8 of the labels, sized for a GPU.
defaults:
  - /method/strong
  - override /data: ccp

name: ccp_semi
data:
  labeled_fraction: 0.125
