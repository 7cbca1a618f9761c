defaults:
  - shared/mask_command
  - shared/command
  - _self_

masks: ???  # The masks to correct, with the images' relative names and the R-Net's classes

hydra:
  help:
    header: "Correct masks: python -m hgr_lightning.rectify model=RNET input=DIRECTORY masks=DIRECTORY output=DIRECTORY"
