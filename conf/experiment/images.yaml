# @package _global_
defaults:
  - override /model: backbone
  - override /data: images

optimizer:
  lr: 2.0e-5
  head_lr_factor: 10
