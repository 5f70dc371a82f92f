# @package _global_
data:
  _target_: digits.DigitsData
  batch_size: 64

model:
  _target_: digits.network
  width: 64

optimizer:
  lr: 0.02
