extends: ../common.yaml
data.train: photos
data.labels: stray.csv
