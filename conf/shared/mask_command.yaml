# @package _global_
defaults:
  - inference
  - _self_

model: ???
input: ???  # An image, or a directory tree of them
output: ???
overlays: false  # Also write NAME.overlay.jpg
probabilities: false  # Also write NAME.probabilities.npy: float16, classes × height × width
overwrite: false  # Also replace masks in `output` that are not unedited predictions. Inputs never are.
