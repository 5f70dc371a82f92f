"""The Hydra configs, which ship as `lightning_finetune.conf`."""
