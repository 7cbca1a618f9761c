defaults:
  - /shared/data@_here_
  - _self_

name: figures
train_count: 800
val_count: 100
