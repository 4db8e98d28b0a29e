# From the ViT paper, at a small size: a ViT, a hybrid and a ResNet, as the data grows.
method: scores_and_flops
data:
  train: {split: train}
  val: {split: t10k, images: 2000}
seeds: [0, 1, 2]
settings:
  recipe: fashion_mnist
  model.image_size: 32
  data.workers: 0
  train.batch_size: 64
  train.duration: 300
  eval.every: null
arms:
  ViT, 20 a class: &vit
    model.patch_size: 8
    data.images_per_class: 20
  ViT, 200 a class: {<<: *vit, data.images_per_class: 200}
  ViT, 2000 a class: {<<: *vit, data.images_per_class: 2000}
  hybrid, 20 a class: &hybrid
    model.patch_size: 8
    model.resnet_stages: [1, 1]
    model.resnet_width: 0.5
    model.depth: 2
    data.images_per_class: 20
  hybrid, 200 a class: {<<: *hybrid, data.images_per_class: 200}
  hybrid, 2000 a class: {<<: *hybrid, data.images_per_class: 2000}
  ResNet, 20 a class: &resnet
    model.name: R26x1
    model.resnet_stages: [1, 1, 1]
    model.resnet_width: 0.5
    data.images_per_class: 20
  ResNet, 200 a class: {<<: *resnet, data.images_per_class: 200}
  ResNet, 2000 a class: {<<: *resnet, data.images_per_class: 2000}
