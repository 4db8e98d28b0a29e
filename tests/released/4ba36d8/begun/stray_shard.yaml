extends: ../common.yaml
data.train: stray
