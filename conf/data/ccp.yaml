defaults:
  - /shared/data@_here_
  - _self_

name: ccp
# Downloaded, once, when no root is given
url: https://github.com/bearpaw/clothing-co-parsing/archive/fe34fb77721a9973fbae92c05f7f12b664d10110.zip
