# @package _global_
# ccp_semi with a ResNet-18 S-Net and a frozen encoder in the R-Net.
defaults:
  - ccp_semi

name: ccp_semi_cpu
sized_for: cpu
