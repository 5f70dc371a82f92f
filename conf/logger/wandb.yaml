_target_: lightning.pytorch.loggers.WandbLogger
project: ${oc.env:WANDB_PROJECT,lightning-finetune}
# With null, the run's folder.
name: null
offline: false
