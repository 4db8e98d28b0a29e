extends: ../common.yaml
objective.name: distill
objective.teacher: bare.pth
