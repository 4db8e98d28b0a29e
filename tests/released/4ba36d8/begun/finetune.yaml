extends: ../common.yaml
init: model
data.train: photos
data.labels: numbers.csv
