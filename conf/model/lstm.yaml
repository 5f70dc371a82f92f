_target_: lightning_finetune.models.lstm.lstm_classifier
embedding_size: 128
hidden_size: 128
dropout: 0.3
