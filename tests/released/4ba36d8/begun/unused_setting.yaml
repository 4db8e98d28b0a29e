extends: ../common.yaml
optim.momentum: 0.5
