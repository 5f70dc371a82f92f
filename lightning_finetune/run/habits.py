"""What other tools call our settings. These names get ours in reply, and are never taken in its place."""

_NAMES_OF_SETTING = {
    "trainer.max_epochs": "e epoch epochs max_epochs n_epochs nb_epochs num_epochs num_train_epochs",
    "trainer.max_steps": "steps max_steps num_steps max_iters iterations max_train_steps",
    "trainer.accumulate_grad_batches": "gradient_accumulation_steps gradient_accumulation grad_accum accumulate",
    "trainer.gradient_clip_val": "max_grad_norm clip_grad grad_clip",
    "trainer.accelerator": "device accelerator",
    "trainer.accelerator=cpu": "cpu use_cpu no_cuda",
    "trainer.accelerator=gpu": "gpu cuda",
    "trainer.devices": "devices gpus num_gpus n_gpu num_processes nproc_per_node",
    "optimizer.lr": "lr lr0 learning_rate learn_rate",
    "optimizer.weight_decay": "wd weight_decay",
    "optimizer.warmup": "warmup warmup_ratio",
    "optimizer.warmup=SHARE_OF_THE_STEPS": "warmup_steps",
    "early_stopping.patience": "patience early_stop early_stopping_patience",
    "checkpoint.every_n_steps": "save_steps",
    "precision=16": "fp16 half",
    "precision=bf16": "bf16 amp",
    "precision": "mixed_precision dtype torch_dtype",
    "logger": "report_to log_with",
    "model.name": "model model_name model_name_or_path model_id model_path base_model pretrained pretrained_model "
    "pretrained_model_name_or_path encoder backbone arch weights",
    "model.lora_rank": "lora lora_r lora_rank use_peft",
    "model.image_size": "imgsz img_size image_size",
    "data.path": "data data_path data_dir data_file dataset dataset_name file csv input input_file train train_data "
    "train_file train_path train_dir",
    "data.validation_path": "val valid validation val_file val_path valid_file validation_file dev_file eval_file",
    "data.test_path": "test test_data test_file test_path",
    "data.validation_fraction": "val_size val_split validation_split",
    "data.test_fraction": "test_size test_split",
    "data.text_column": "text text_col text_column text_column_name text_column_names",
    "data.label_column": "label labels label_col label_column label_column_name target target_col target_column",
    "data.task": "task task_name problem_type",
    "data.batch_size": "b bs batch batch_size batchsize train_batch_size per_device_train_batch_size",
    "data.max_length": "max_len max_length max_seq_len max_seq_length seq_len",
    "data.max_rows": "limit nrows max_samples max_train_samples",
    "export.formats=[FORMAT]": "export format formats export_format",
    "export.formats=[onnx]": "onnx",
    "output_dir": "o out output outdir out_dir output_path save_dir model_dir log_dir logdir",
    "overwrite=true": "force overwrite_output_dir",
    "resume=true": "resume_from_checkpoint ckpt_path",
    "dry_run=true": "dryrun fast_dev_run",
    "seed": "random_seed random_state seed_everything",
}
_SETTING_OF_NAME = {name: setting for setting, names in _NAMES_OF_SETTING.items() for name in names.split()}
# Any name may be an argument there.
_OPEN_SECTIONS = ("callbacks.", "logger.", "regularize.", "unfreeze.")


def our_setting(key: str) -> str | None:
    """Our key for it, with the value where the name implies one. The section before the name does not count."""
    setting = _SETTING_OF_NAME.get(key.rpartition(".")[2].lower().replace("-", "_"))
    return None if setting == key or key.startswith(_OPEN_SECTIONS) else setting
