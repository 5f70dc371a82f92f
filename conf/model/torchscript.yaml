_target_: lightning_finetune.models.archive.archive_classifier
name: null
dropout: null
# With no name, the run first makes an archive of this encoder.
default_encoder: sentence-transformers/all-MiniLM-L6-v2
revision: null
forget_labels: false
