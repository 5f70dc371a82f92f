# @package _global_
defaults:
  - bert_reviews
  - _self_

data:
  task: upper_bound.UpperBound
