# @package _global_
defaults:
  - override /model: bert
  - override /data: reviews

optimizer:
  lr: 1.0e-4
  head_lr_factor: 10

regularize:
  head: {pattern: head.weight, l1: 0.0, l2: 1.0e-4}
