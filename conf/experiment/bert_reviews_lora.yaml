# @package _global_
defaults:
  - override /model: bert
  - override /data: reviews

model:
  lora_rank: 8

optimizer:
  lr: 1.0e-3
