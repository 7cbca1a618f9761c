# @package _global_
# The strong recipe on your own directory: images/, masks/ and labels.yaml.
defaults:
  - /method/strong
  - override /data: folder

name: custom_semi
sized_for: auto
