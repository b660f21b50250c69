"""Tiny random models for images, with their processors, and pictures for them."""

import base64
import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

import tiny
import zoo
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.media.image_processor import load_processor

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
TOWER = zoo.TOWER | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 2}
CLASSIFIERS = {
    "vit": TOWER | {"hidden_dropout_prob": 0.1},
    "dinov2": {k: v for k, v in TOWER.items() if k != "intermediate_size"},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "swin": {"image_size": 32, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
}  # fmt: skip
VISION_LANGUAGE = ("gemma3", "qwen2_5_vl", "llava", "idefics3")
# Like most, it reads a content that is a list of parts.
TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def picture(colour, seed=0, size=None):
    """Noise around a colour, in a size that the seed chooses."""
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(30, 90, 2).tolist()
    pixels = rng.normal(COLOURS[colour], 25, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(Path(file).read_bytes()).decode()}"


def labelled(count, seed=0, folder="photos"):
    """Writes a folder for each class, and returns its files as rows, in its order."""
    rows = []
    for index in range(count):
        colour = list(COLOURS)[index % 3]
        file = Path(folder, colour, f"{seed}-{index:03}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        picture(colour, 1000 * seed + index).save(file)
        rows.append({"image": str(file), "label": colour})
    return sorted(rows, key=lambda row: row["image"])


def conversations(count, seed=0, folder="photos"):
    """In TRL's spelling. Of four rows one has no image, and one has two, in two turns."""
    files, rows = labelled(2 * count, seed, folder), []
    for index, text in enumerate(tiny.exchanges(count, seed)):
        own = [files[index], files[-1 - index]][: (1, 0, 2, 1)[index % 4]]
        messages = []
        for file in own or [None]:
            parts = [{"type": "image"}] * bool(file) + [{"type": "text", "text": text["prompt"]}]
            reply = file["label"] if file else text["completion"].strip()
            messages.append({"role": "user", "content": parts})
            messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        rows.append({"messages": messages, "images": [file["image"] for file in own]})
    return rows


def processor_of(folder):
    return load_processor(folder, transformers.AutoConfig.from_pretrained(folder), with_text=True)


def plain_inputs(processor, row, *, prompt=False):
    """What transformers alone makes of a row of `conversations`."""
    messages = row["messages"][:-1] if prompt else row["messages"]
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False)
    images = [Image.open(file) for file in row["images"]]
    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
    )


def save(folder, kind):
    torch.manual_seed(0)
    with quiet_libraries():
        if kind in CLASSIFIERS:
            config = transformers.AutoConfig.for_model(kind, **CLASSIFIERS[kind])
            transformers.AutoModel.from_config(config).save_pretrained(folder)
            processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
        else:
            processor, settings = globals()[f"_{kind}"]()
            own = {"vocab_size": 400, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
            settings["text_config"] = settings["text_config"] | own
            config = transformers.AutoConfig.for_model(kind, **settings)
            model = transformers.AutoModelForImageTextToText.from_config(config)
            with torch.no_grad():
                for weight in model.parameters():
                    weight += (
                        0.1 * torch.randn_like(weight) * (weight.ndim == 1 or not weight.any())
                    )
            model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return str(folder)


def _words(**tokens):
    words = tiny.tokenizer(specials=tokens.values())
    words.pad_token = "<pad>"
    words._set_model_specific_special_tokens(tokens)
    return words, {name: words.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _gemma3():
    words, ids = _words(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, words, TEMPLATE.replace("IMAGE", "<boi>"), 4)
    settings = {"text_config": zoo.GEMMA3, "vision_config": TOWER, "mm_tokens_per_image": 4}
    return processor, settings | {f"{name}_index": index for name, index in ids.items()}


def _llava():
    words, ids = _words(image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images,
        words,
        8,
        "default",
        TEMPLATE.replace("IMAGE", "<image>\n"),
        num_additional_image_tokens=1,
    )
    return processor, {
        "text_config": zoo.DECODER | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": ids["image_token"],
    }


def _idefics3():
    """It cuts an image into tiles, more for a square one."""
    words, ids = _words(image_token="<image>")
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, words, 1, TEMPLATE.replace("IMAGE", "<image>")
    )
    return processor, {
        "text_config": zoo.DECODER | {"model_type": "llama"},
        "vision_config": TOWER,
        "scale_factor": 4,
        "image_token_id": ids["image_token"],
        "pad_token_id": 1,
    }


def _qwen2_5_vl():
    """Its tokens grow with the image, and have positions in three dimensions."""
    words, ids = _words(
        image_token="<pad_i>",
        video_token="<pad_v>",
        vision_start_token="<vs>",
        vision_end_token="<ve>",
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=256, max_pixels=2**20)
    template = TEMPLATE.replace("IMAGE", "<vs><pad_i><ve>")

    def save_without_videos(folder):  # whose processor would need torchvision
        images.save_pretrained(folder)
        words.save_pretrained(folder)  # with no template, which is the processor's alone
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template}))

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    return SimpleNamespace(save_pretrained=save_without_videos), {
        "text_config": zoo.DECODER | {"rope_parameters": rope},
        "vision_config": zoo.QWEN_IMAGES
        | {"patch_size": 8, "window_size": 32, "fullatt_block_indexes": [0]},
        **{f"{name}_id": index for name, index in ids.items()},
    }
