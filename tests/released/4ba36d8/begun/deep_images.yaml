extends: ../common.yaml
data.train: deep
