extends: common.yaml
model: {drop_path: 0.3, layer_scale: 0.5, class_position: false}
augment: {three_augment: true, color_jitter: 0.3, repeats: 3, cutmix: 1.0}
optim: {name: lamb, lr: 0.05, eps: 1.0e-4}
