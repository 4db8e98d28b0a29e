about:
  summary: finetune_small with LoRA, at the higher rate that low-rank terms need
  source: This project, with the method of Hu et al., arXiv 2106.09685
  published: none
  note: Tried with DINOv2-S on Fashion-MNIST only.
extends: finetune_small
model:
  lora_rank: 8
optim:
  lr: 5.0e-4
  layer_decay: 1
  head_lr_scale: 2
