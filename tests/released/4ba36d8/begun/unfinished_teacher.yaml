extends: ../common.yaml
objective.name: distill
objective.teacher: begun/lamb
