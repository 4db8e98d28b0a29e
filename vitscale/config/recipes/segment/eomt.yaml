# The architecture and the normalisation come with --init, so this serves every ViT.
about:
  summary: Semantic segmentation by EoMT, with queries in the ViT's last blocks
  source: Kerssies et al., arXiv 2503.19108
  published: ADE20K mIoU 58.4 from DINOv2 L, and 59.5 from DINOv3 L
  note: >-
    It has not been reproduced here. These are the settings for DINOv2, but the backbone keeps its
    patch size, where the paper resizes 14 to 16. Ignored pixels add no loss, where the paper counts
    them as outside every mask. The loss's points lie on random rows and columns that an image's
    masks share, and all layers are matched on the same points. The class loss is divided by the
    whole step's weights. Warm-ups and fading are fractions of the run, and the backbone's rate
    decays from the end of the head's warm-up. Only weight matrices decay. Colours are jittered
    together, crops are scaled as in the other recipes, and windows overlap as eval.stride says. It
    trains in bf16, not fp16.
model:
  head: eomt
  image_size: 512  # rounded up to whole patches
objective:
  name: eomt
  backbone_warmup: [0.0128, 0.0383]  # steps 500 to 1,500 on ADE20K
augment:
  scale_jitter: [0.5, 2.0]
  color_jitter: 0.3
  saturation_jitter: 0.5
  hue_jitter: 0.05
  jitter_probability: 0.5
optim:
  name: adamw
  lr: 1.0e-4
  layer_decay: 0.8
  schedule: poly
  weight_decay: 0.05
  clip: 0.01
train:
  batch_size: 16
  duration: 31ep  # about 39,000 steps on ADE20K
  warmup: 1.28%  # 500 steps
eval:
  every: 10%
