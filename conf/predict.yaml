defaults:
  - shared/mask_command
  - shared/command
  - _self_

hydra:
  help:
    header: "Write a mask for each image: python -m hgr_lightning.predict model=MODEL input=IMAGE_OR_DIRECTORY output=DIRECTORY"
