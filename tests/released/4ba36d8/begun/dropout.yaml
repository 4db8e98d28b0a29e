extends: ../common.yaml
model.dropout: 0.1
