defaults:
  - /shared/data@_here_
  - _self_

name: atr
