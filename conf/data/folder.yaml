defaults:
  - /shared/data@_here_
  - _self_

name: folder
val_fraction: 0.2  # The probability that a mask is held out when there is no val_id.txt
unedited_drafts: unlabeled  # Masks that a model predicted and nobody edited: unlabeled, or train (never scored)
empty_masks: unlabeled  # Masks with no foreground: unlabeled, or negative (images that show no person)
