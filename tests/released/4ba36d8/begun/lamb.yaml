extends: ../common.yaml
optim.name: lamb
