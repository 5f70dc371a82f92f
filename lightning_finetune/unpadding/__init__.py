"""Padding-free encoders. Importing this loads no transformers."""

from lightning_finetune.unpadding.installation import is_unpadded, unpad
from lightning_finetune.unpadding.override import remove_unpadding

__all__ = ["is_unpadded", "remove_unpadding", "unpad"]
