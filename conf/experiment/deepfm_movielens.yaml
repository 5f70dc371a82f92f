# @package _global_
defaults:
  - override /model: deepfm
  - override /data: movielens

trainer:
  max_epochs: 5

optimizer:
  lr: 3.0e-3
  weight_decay: 0.0

regularize:
  linear: {pattern: linear_*, l1: 0.0, l2: 1.0e-5}
  embeddings: {pattern: embeddings.*, l1: 0.0, l2: 1.0e-4}
  network: {pattern: network.*.weight, l1: 0.0, l2: 1.0e-4}
