# @package _global_
# The protocol of the paper's 56.34: all of train is labeled, and the val and test images are the
# unlabeled set. Its val scores are transductive.
defaults:
  - override /data: lip

name: lip_full
data:
  unlabeled: [val, test]
