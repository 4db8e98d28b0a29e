extends: ../common.yaml
model.freeze: 0
