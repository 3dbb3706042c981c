"""The architectures, each as small as its own arguments allow, with inputs for it.

A builder returns the layer and the arguments of its `forward`, as a dict by name or as a tuple.
"""

import numpy as np

from benchmarks.peers.zoo_packages import load
from tests.zoo import detectors

CLASSES, WORDS = 5, 64


def images(size):
    return (np.random.default_rng(0).normal(size=(2, 3, size, size)).astype("float32"),)


def vision(name, size=64, **options):
    def build():
        return getattr(load("paddle.vision.models"), name)(**options), images(size)

    return "paddle.vision", build


def clas(path, size=64, **options):
    def build():
        module, name = f"paddleclas.ppcls.arch.backbone.{path}".rsplit(".", 1)
        return getattr(load(module), name)(class_num=CLASSES, **options), images(size)

    return "paddleclas", build


def seg(name, backbone=None, size=64, **options):
    def build():
        models = load("paddleseg.models")
        parts = {"backbone": backbone(models.backbones)} if backbone else {}
        return getattr(models, name)(num_classes=CLASSES, **parts, **options), images(size)

    return "paddleseg", build


def resnet(backbones):
    return backbones.ResNet18_vd()


def stdc(backbones):
    return backbones.stdcnet.STDCNet(base=8, layers=[2, 2, 2])


def mix_transformer(backbones):
    return backbones.mix_transformer.MixVisionTransformer(**PYRAMID, drop_path_rate=0.1)


def hrnet(backbones):
    stages = {}
    for stage in (2, 3, 4):
        stages[f"stage{stage}_num_modules"] = 1
        stages[f"stage{stage}_num_blocks"] = [1] * stage
        stages[f"stage{stage}_num_channels"] = [4, 8, 12, 16][:stage]
    return backbones.hrnet.HRNet(stage1_num_blocks=[1], stage1_num_channels=[8], **stages)


def nlp(folder, name, config, feeds=("input_ids",), **options):
    def build():
        module = load(f"paddlenlp.transformers.{folder}.modeling")
        layer = getattr(module, name)(getattr(module, config)(vocab_size=WORDS, **options))
        ids = np.random.default_rng(0).integers(4, WORDS, (len(feeds), 2, 8))
        return layer, dict(zip(feeds, ids, strict=True))

    return "paddlenlp", build


PYRAMID = {"embed_dims": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "num_heads": [1, 2, 2, 4]}
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 32,
}
PAIR = "input_ids", "decoder_input_ids"
BART = {
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}

CLASSIFICATION = {
    "ResNet-18": vision("resnet18", num_classes=CLASSES),
    "MobileNetV3": vision("mobilenet_v3_small", scale=0.35, num_classes=CLASSES),
    "ShuffleNetV2": vision("shufflenet_v2_x0_25", num_classes=CLASSES),
    "SqueezeNet": vision("squeezenet1_1", num_classes=CLASSES),
    "PP-LCNet": clas("legendary_models.pp_lcnet.PPLCNet_x0_25"),
    "Swin": clas(
        "legendary_models.swin_transformer.SwinTransformer",
        size=32,
        img_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[1, 2],
        window_size=4,
    ),
    "ViT": clas(
        "model_zoo.vision_transformer.VisionTransformer",
        img_size=64,
        embed_dim=16,
        depth=2,
        num_heads=2,
        drop_path_rate=0.1,
    ),
    "ConvNeXt": clas(
        "model_zoo.convnext.ConvNeXt", depths=[1] * 4, dims=[8, 16, 24, 32], drop_path_rate=0.1
    ),
    "RepVGG": clas("model_zoo.repvgg.RepVGG", num_blocks=[1, 2, 1, 1], width_multiplier=[0.25] * 4),
    "PVTv2": clas("model_zoo.pvt_v2.PyramidVisionTransformerV2", img_size=64, **PYRAMID),
    "VAN": clas("model_zoo.van.VAN", img_size=64, embed_dims=[8, 16, 24, 32], depths=[1] * 4),
    "ResNeSt": clas(
        "model_zoo.resnest.ResNeSt",
        layers=[1] * 4,
        radix=2,
        deep_stem=True,
        stem_width=32,
        avg_down=True,
        avd=True,
    ),
}
SEGMENTATION = {
    "U-Net": seg("UNet", size=32, use_deconv=True),
    "BiSeNetV2": seg("BiSeNetV2"),
    "Fast-SCNN": seg("FastSCNN"),
    "SegNet": seg("SegNet", size=32),
    "PP-LiteSeg": seg("PPLiteSeg", stdc, cm_out_ch=16, arm_out_chs=[8, 12, 16]),
    "DeepLabV3+": seg("DeepLabV3P", resnet, size=32, aspp_out_channels=256),
    "PSPNet": seg("PSPNet", resnet, size=32, pp_out_channels=16),
    "DANet": seg("DANet", resnet, size=32, backbone_indices=[2, 3]),
    "OCRNet": seg("OCRNet", hrnet, backbone_indices=[0], ocr_mid_channels=16, ocr_key_channels=8),
    "SegFormer": seg("SegFormer", mix_transformer, embedding_dim=16),
}
DETECTION = {name: ("paddledet", build) for name, build in detectors.BUILDERS.items()}
LANGUAGE = {
    "ERNIE": nlp("ernie", "ErnieForSequenceClassification", "ErnieConfig", **SMALL),
    "BERT": nlp("bert", "BertForMaskedLM", "BertConfig", **SMALL),
    "ALBERT": nlp("albert", "AlbertModel", "AlbertConfig", embedding_size=8, **SMALL),
    "ELECTRA": nlp("electra", "ElectraDiscriminator", "ElectraConfig", embedding_size=8, **SMALL),
    "RoFormer": nlp("roformer", "RoFormerModel", "RoFormerConfig", embedding_size=16, **SMALL),
    "MPNet": nlp("mpnet", "MPNetModel", "MPNetConfig", **SMALL),
    "FNet": nlp("fnet", "FNetModel", "FNetConfig", **SMALL),
    "GPT": nlp("gpt", "GPTForCausalLM", "GPTConfig", **SMALL),
    "Llama": nlp("llama", "LlamaForCausalLM", "LlamaConfig", **SMALL),
    "BLOOM": nlp("bloom", "BloomForCausalLM", "BloomConfig", hidden_size=16, n_layer=2, n_head=2),
    "T5": nlp("t5", "T5ForConditionalGeneration", "T5Config", PAIR, **T5),
    "BART": nlp("bart", "BartForConditionalGeneration", "BartConfig", PAIR, **BART),
    "XLNet": nlp("xlnet", "XLNetModel", "XLNetConfig", d_model=16, n_layer=2, n_head=2, d_inner=32),
}
TASKS = {
    "Classification": CLASSIFICATION,
    "Segmentation": SEGMENTATION,
    "Detection": DETECTION,
    "Language": LANGUAGE,
}
MODELS = {name: entry for models in TASKS.values() for name, entry in models.items()}
