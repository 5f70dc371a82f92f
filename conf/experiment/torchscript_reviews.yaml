# @package _global_
defaults:
  - override /model: torchscript
  - override /data: reviews

data:
  tokenizer: ${finetune.archive_tokenizer:${model.name},${model.default_encoder}}

optimizer:
  lr: 1.0e-4
  head_lr_factor: 10
