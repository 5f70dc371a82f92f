# @package _global_
defaults:
  - override /model: torchscript
  - override /data: reviews

data:
  # The tokenizer.json beside the archive, if there is one.
  tokenizer:
    - ${model.name}
    - ${model.default_encoder}

optimizer:
  lr: 1.0e-4
  head_lr_factor: 10
