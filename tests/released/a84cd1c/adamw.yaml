extends: common.yaml
model: {drop_path: 0.4, patch_dropout: 0.25, layer_scale: 0.5}
augment: {rand_augment: rand-m9-mstd0.5-inc1, erase: 0.5, mixup: 0.8, cutmix: 1.0}
optim: {lr: 0.02, eps: 1.0e-4, ema: 0.9, layer_decay: 0.7}
