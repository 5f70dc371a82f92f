# docs/configuration.md explains every key.
defaults:
  - _self_
  - model: null
  - data: null
  - strategy: auto
  - precision: auto
  - logger: csv
  - override hydra/help: finetune
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
output_dir: null
overwrite: false
resume: false
dry_run: false
baselines: true
# It should pay with CUDA graphs, which have not run on a real GPU.
compile: false

trainer:
  accelerator: auto
  devices: auto
  num_nodes: 1
  max_epochs: null
  max_steps: -1
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0

optimizer:
  lr: 1.0e-4
  head_lr_factor: 1
  weight_decay: 0.01
  warmup: 0.1

regularize: {}
unfreeze: {}
callbacks: {}

early_stopping:
  patience: null
  monitor: null
  min_delta: 0.0

checkpoint:
  every_n_steps: null
  every_n_minutes: 10

export:
  formats: [torchscript]

# The run makes its own folder, so Hydra writes nothing but the record of a sweep.
hydra:
  output_subdir: null
  job:
    name: train
  run:
    dir: .
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: .
  callbacks:
    sweep:
      _target_: lightning_finetune.commands.sweep.BeginSweep
