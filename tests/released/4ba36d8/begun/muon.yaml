extends: ../common.yaml
optim.name: muon
optim.muon_lr: 2
train.cuda_graphs: true
