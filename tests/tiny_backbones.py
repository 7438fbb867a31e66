"""Backbones with random weights, saved as the hub would hold them, and data that even they can tell apart."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

COLOURS = ["red", "green", "blue", "yellow", "white"]
TOPICS = {
    "food": "bread soup rice apple",
    "money": "bank card loan coin",
    "travel": "train hotel ship road",
    "weather": "rain snow wind cloud",
}


def save_timm(folder):
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder.mkdir()
    network = timm.create_model("test_resnet")
    save_file(network.state_dict(), folder / "model.safetensors")
    own = network.pretrained_cfg | {"input_size": [3, 32, 32], "crop_pct": 0.5, "interpolation": "bicubic"}
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": own}))
    return folder


def save_vit(folder):
    """As a classifier, whose checkpoint holds no pooler."""
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, **_SIZES)).save_pretrained(folder)
    own = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.2, 0.4, 0.6]}
    (folder / "preprocessor_config.json").write_text(json.dumps(own))
    return folder


def save_bert(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *" ".join(TOPICS.values()).split()]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}, model_max_length=32).save_pretrained(
        folder
    )
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **_SIZES)).save_pretrained(folder)
    return folder


def photos(colours, count=10, seed=0):
    """Noisy pictures of many sizes, and their colours."""
    generator, labels = np.random.default_rng(seed), np.repeat(colours, count)
    clean = (np.asarray(Image.new("RGB", tuple(generator.integers(12, 90, 2)), each)) for each in labels)
    return [Image.fromarray(each ^ generator.integers(0, 64, each.shape, np.uint8)) for each in clean], labels


def write_photos(folder, colours, count=10, seed=0):
    for index, (image, label) in enumerate(zip(*photos(colours, count, seed), strict=True)):
        Path(folder, label).mkdir(parents=True, exist_ok=True)
        image.save(Path(folder, label, f"{index:03}.jpg"))


def messages(topics, count=15, seed=0):
    generator, labels = np.random.default_rng(seed), np.repeat(topics, count)
    words = (generator.choice(TOPICS[each].split(), generator.integers(4, 9)) for each in labels)
    return pd.DataFrame({"message": ["the " + " ".join(each) for each in words], "topic": labels})


_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
