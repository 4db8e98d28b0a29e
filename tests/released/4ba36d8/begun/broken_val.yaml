extends: ../common.yaml
data.val: broken
