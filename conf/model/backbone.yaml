_target_: lightning_finetune.models.backbone.pretrained_backbone
name: facebook/dinov2-small
revision: null
frozen: true
image_size: null
dropout: null
forget_labels: false
