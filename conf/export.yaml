defaults:
  - shared/command
  - _self_

model: ???
output: ???

hydra:
  help:
    header: "Export a parser to ONNX: python -m hgr_lightning.export model=MODEL output=model.onnx"
