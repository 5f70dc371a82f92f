"""The architectures of export_zoo.py: narrow and shallow, with their real strides, windows and input sizes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

WORDS = 100


class Entry(NamedTuple):
    """`inputs` gives the example and then fresh inputs, each as keyword arguments."""

    kind: str
    build: Callable[[], nn.Module]
    inputs: Callable[[], list[dict]]


def tokens(*lengths, last=None):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, WORDS - 5, mask.shape) * mask
    if last is not None:
        ids[range(len(lengths)), [length - 1 for length in lengths]] = last
    return {"input_ids": ids, "attention_mask": mask}


def texts():
    return [tokens(31, 18), tokens(7, 31, 22), tokens(3), tokens(77, 13, 40), tokens(411, 190)]


def long_texts():
    return [tokens(1024, 700), tokens(300, 1024, 911), tokens(90), tokens(1777, 1300)]


def translations():
    sizes = [(12, (31, 18)), (12, (5, 31, 9)), (1, (13,)), (45, (77, 13, 40)), (170, (230, 190))]
    return [
        tokens(*lengths) | {"decoder_input_ids": torch.randint(5, WORDS, (len(lengths), target))}
        for target, lengths in sizes
    ]


def waves():
    shapes = [(1, 16000), (3, 16000), (2, 7311), (1, 52000), (1, 163000)]
    return [{"input_values": torch.randn(shape)} for shape in shapes]


def spectrograms(name, *shape):
    return [{name: torch.randn(rows, *shape)} for rows in (1, 3)]


def speech_and_text():
    return [
        {"input_features": torch.randn(rows, 80, 3000), "decoder_input_ids": torch.randint(5, WORDS, (rows, length))}
        for rows, length in [(1, 6), (2, 6), (1, 1), (3, 57)]
    ]


def pictures(name, side=224):
    """At the example's size, and at others, of which a model may reject some."""
    sizes = [(1, side, side), (5, side, side), (2, side + 96, side + 160), (1, side - 75, side + 43), (1, 448, 448)]
    return [{name: torch.randn(rows, 3, height, width)} for rows, height, width in sizes]


def scenes():
    sizes = [(320, 400), (320, 400), (427, 640), (375, 250)]
    return [{"images": [torch.rand(3, *size)]} for size in sizes]


def clips():
    return [{"x": torch.randn(shape)} for shape in [(1, 3, 8, 112, 112), (2, 3, 8, 112, 112), (1, 3, 19, 90, 130)]]


def captions():
    counts = [(2, (9, 6)), (2, (4, 9)), (1, (21, 3, 14)), (5, (7,))]
    return [
        tokens(*lengths, last=WORDS - 1) | {"pixel_values": torch.randn(rows, 3, 224, 224)} for rows, lengths in counts
    ]


def from_transformers(kind, head, **settings):
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_config(transformers.AutoConfig.for_model(kind, **settings))


def from_timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=5, **settings)


def from_torchvision(name, **settings):
    import torchvision

    return torchvision.models.get_model(name, num_classes=5, **settings)


def torchvision_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 8, [2, 2, 1, 1], [2] * 4, [7, 7], num_classes=5)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(224, 16, 2, 2, 16, 32, num_classes=5)


def torchvision_vgg():
    from torchvision.models import vgg

    model = vgg.VGG(vgg.make_layers([4, "M", 4, "M", 8, "M", 8, "M", 8, "M"]), init_weights=False)
    model.classifier = nn.Linear(8 * 7 * 7, 5)
    return model


def torchvision_densenet():
    from torchvision.models import DenseNet

    return DenseNet(4, (2, 2, 2, 2), 8, num_classes=5)


def torchvision_video():
    from torchvision.models.video import resnet

    return resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv3DSimple] * 4, [1] * 4, resnet.BasicStem, num_classes=5)


def torchvision_detector(name, **settings):
    from torchvision.models import detection

    layers = [
        nn.Sequential(nn.Conv2d(3 if at == 0 else 32, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for at in range(4)
    ]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 32
    ratios = (1.0,) if name == "FCOS" else (0.5, 1.0, 2.0)
    anchors = detection.rpn.AnchorGenerator(((32,) if name == "FCOS" else (32, 64, 128),), (ratios,))
    key = "rpn_anchor_generator" if "RCNN" in name else "anchor_generator"
    return getattr(detection, name)(backbone, num_classes=3, min_size=320, max_size=640, **{key: anchors}, **settings)


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TWO_HALVES = {
    "d_model": 16,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
}
WAVE = {**SMALL, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "vocab_size": 32}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8, 8, 16], "depths": [1] * 4, "layer_type": "basic"}
RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}


def text(kind, head="ForSequenceClassification", inputs=texts, **settings):
    return Entry("text", partial(from_transformers, kind, head, **SPECIAL | settings), inputs)


def decoder(kind, **settings):
    return text(kind, "ForCausalLM", **SMALL | {"num_key_value_heads": 1, "head_dim": 8} | settings)


def seq2seq(kind, **settings):
    build = partial(from_transformers, kind, "ForSeq2SeqLM", decoder_start_token_id=0, **SPECIAL, **settings)
    return Entry("seq2seq", build, translations)


def audio(kind, head, inputs=waves, **settings):
    return Entry("audio", partial(from_transformers, kind, head, **settings), inputs)


def vision(kind, head="ForImageClassification", group="vision", side=224, **settings):
    return Entry(group, partial(from_transformers, kind, head, **settings), partial(pictures, "pixel_values", side))


def of_images(build, *arguments, side=224, **settings):
    return Entry("vision", partial(build, *arguments, **settings), partial(pictures, "x", side))


def detector(name, **settings):
    return Entry("detection", partial(torchvision_detector, name, **settings), scenes)


ZOO = {
    "bert": text("bert", **SMALL),
    "roberta": text("roberta", "ForTokenClassification", **SMALL),
    "distilbert": text("distilbert", "ForQuestionAnswering", dim=16, n_layers=2, n_heads=2, hidden_dim=32),
    "albert": text("albert", embedding_size=8, **SMALL),
    "electra": text("electra", "ForMaskedLM", embedding_size=8, **SMALL),
    "mpnet": text("mpnet", **SMALL),
    "deberta_v2": text("deberta-v2", pooler_hidden_size=16, **RELATIVE, **SMALL),
    "modernbert": text("modernbert", cls_token_id=1, sep_token_id=2, **SMALL),
    "xlnet": text("xlnet", d_model=16, n_layer=2, n_head=2, d_inner=32, d_head=8),
    "longformer": text("longformer", inputs=long_texts, attention_window=512, max_position_embeddings=4098, **SMALL),
    "gpt2": text("gpt2", "ForCausalLM", n_embd=16, n_layer=2, n_head=2),
    "bloom": text("bloom", "ForCausalLM", hidden_size=16, n_layer=2, n_head=2),
    "llama": decoder("llama"),
    "mistral": decoder("mistral", sliding_window=128),
    "gemma2": decoder("gemma2", sliding_window=128),
    "mixtral": decoder("mixtral", num_local_experts=8),
    "t5": seq2seq("t5", d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2),
    "bart": seq2seq("bart", **TWO_HALVES),
    "marian": seq2seq("marian", **TWO_HALVES),
    "m2m_100": seq2seq("m2m_100", **TWO_HALVES),
    "whisper": audio("whisper", "ForSpeechSeq2Seq", speech_and_text, decoder_start_token_id=1, **SPECIAL, **TWO_HALVES),
    "wav2vec2": audio("wav2vec2", "ForCTC", **WAVE),
    "hubert": audio("hubert", "ForAudioClassification", **WAVE),
    "wavlm": audio("wavlm", "ForAudioClassification", **WAVE),
    "ast": audio(
        "audio-spectrogram-transformer",
        "ForAudioClassification",
        partial(spectrograms, "input_values", 1024, 128),
        **SMALL,
    ),
    "vit": vision("vit", **SMALL),
    "dinov2": vision("dinov2", **SMALL),
    "swin": vision("swin", embed_dim=8, depths=[2, 2, 1, 1], num_heads=[2] * 4),
    "convnext": vision("convnext", hidden_sizes=[4, 8, 8, 16], depths=[1] * 4),
    "segformer": vision(
        "segformer", "ForSemanticSegmentation", hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8
    ),
    "clip": Entry(
        "vision",
        partial(from_transformers, "clip", "", text_config=SMALL | SPECIAL, vision_config=SMALL, projection_dim=8),
        captions,
    ),
    "timm_resnet": of_images(from_timm, "test_resnet"),
    "timm_tf_efficientnet": of_images(from_timm, "test_efficientnet", pad_type="same"),
    "timm_mobilenetv3": of_images(from_timm, "mobilenetv3_small_050"),
    "timm_convnextv2": of_images(from_timm, "convnextv2_atto", depths=(1,) * 4, dims=(8, 8, 16, 16)),
    "timm_nfnet": of_images(from_timm, "test_nfnet"),
    "timm_vit": of_images(from_timm, "vit_tiny_patch16_224", depth=2, embed_dim=24, dynamic_img_size=True),
    "timm_swin": of_images(from_timm, "swin_tiny_patch4_window7_224", embed_dim=12, depths=(2, 2, 1, 1)),
    "timm_mixer": of_images(from_timm, "mixer_s32_224"),
    "timm_pvt_v2": of_images(from_timm, "pvt_v2_b0", depths=(1,) * 4, embed_dims=(8, 8, 10, 16)),
    "torchvision_shufflenet": of_images(from_torchvision, "shufflenet_v2_x0_5"),
    "torchvision_squeezenet": of_images(from_torchvision, "squeezenet1_1"),
    "torchvision_densenet": of_images(torchvision_densenet),
    "torchvision_vgg": of_images(torchvision_vgg),
    "torchvision_vit": of_images(torchvision_vit),
    "torchvision_swin": of_images(torchvision_swin),
    "torchvision_lraspp": Entry(
        "vision",
        partial(from_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None),
        partial(pictures, "input"),
    ),
    "torchvision_r3d": Entry("vision", torchvision_video, clips),
    "detr": vision(
        "detr",
        "ForObjectDetection",
        "detection",
        side=320,
        backbone_config={"model_type": "resnet", "out_features": ["stage4"], **RESNET},
        num_queries=10,
        **TWO_HALVES,
    ),
    "yolos": vision("yolos", "ForObjectDetection", "detection", side=320, num_detection_tokens=10, **SMALL),
    "torchvision_faster_rcnn": detector("FasterRCNN", rpn_post_nms_top_n_test=50),
    "torchvision_retinanet": detector("RetinaNet", score_thresh=0.02),
    "torchvision_fcos": detector("FCOS"),
}
