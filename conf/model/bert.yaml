_target_: lightning_finetune.models.encoder.pretrained_classifier
name: sentence-transformers/all-MiniLM-L6-v2
revision: null
head: null
dropout: null
unpad: true
lora_rank: null
forget_labels: false
