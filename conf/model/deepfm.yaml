_target_: lightning_finetune.models.deepfm.deepfm
embedding_size: 16
hidden_sizes: [128, 64]
dropout: 0.2
