defaults:
  - data: folder
  - shared/inference
  - shared/command
  - _self_

model: null
predictions: null  # Any tool's directory of masks, in place of a model
split: val  # train, val, test, or hidden: the train images outside data.labeled_fraction
seed: 0  # With split=hidden, the run's seed
output: ???

hydra:
  help:
    header: |-
      Score a model, or a directory of masks:
      python -m hgr_lightning.evaluate model=MODEL (or predictions=DIRECTORY) data=lip data.root=DIRECTORY output=DIRECTORY
      data is one of lip, atr, ccp, folder and figures.
