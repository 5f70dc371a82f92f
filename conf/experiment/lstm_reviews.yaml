# @package _global_
defaults:
  - override /model: lstm
  - override /data: reviews

trainer:
  max_epochs: 4

optimizer:
  lr: 3.0e-3
