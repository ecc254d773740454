"""Tiny detectors with random weights, saved as a published one is."""

import torch
import transformers as hf

CLASSES = ["bird", "cat", "dog"]
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_LAST_THREE = {"out_features": ["stage2", "stage3", "stage4"]}
_SHAPE = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12, "dropout": 0.0}
_HYBRID = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
_SIDES = {"size": {"shortest_edge": 64, "longest_edge": 107}}
_WORDS = {"bird": 5, "cat": 6, "dog": 7, "red": 8, "[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, ".": 1012}


def _parts(kind):
    square = hf.RTDetrImageProcessor(size={"height": 64, "width": 64})
    if kind == "detr":
        backbone = hf.ResNetConfig(**_RESNET, out_features=["stage3"])
        return hf.DetrConfig(backbone_config=backbone, **_SHAPE), hf.DetrImageProcessor(**_SIDES)
    if kind == "deformable_detr":
        backbone = hf.ResNetConfig(**_RESNET, **_LAST_THREE)
        config = hf.DeformableDetrConfig(backbone_config=backbone, auxiliary_loss=True, **_SHAPE)
        return config, hf.DeformableDetrImageProcessor(**_SIDES)
    if kind in ("rt_detr", "d_fine"):
        backbone, config = hf.RTDetrResNetConfig(**_RESNET, **_LAST_THREE), hf.CONFIG_MAPPING[kind]
        return config(backbone_config=backbone, num_denoising=4, **_SHAPE, **_HYBRID), square
    vocabulary = [next((word for word, at in _WORDS.items() if at == n), f"[unused{n}]") for n in range(1030)]
    tokenizer = hf.BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)})
    text = {"vocab_size": 1030, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    backbone = hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, **_LAST_THREE)
    config = hf.GroundingDinoConfig(
        backbone_config=backbone, text_config=text | {"intermediate_size": 16}, two_stage=True, **_SHAPE
    )
    return config, hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessor(**_SIDES), tokenizer)


def save_detector(kind, folder, classes=CLASSES):
    config, processor = _parts(kind)
    config.id2label = dict(enumerate(classes))
    torch.manual_seed(0)
    auto = hf.AutoModelForZeroShotObjectDetection if kind == "grounding_dino" else hf.AutoModelForObjectDetection
    auto.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
