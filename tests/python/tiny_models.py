"""Makes a tiny model of any architecture in transformers, batches for it, and its loss."""

import copy
import inspect

import torch
import transformers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tiny_configs import CLASSES, END_OF_TOKENS, FIRST_TOKEN, HEAD, IMAGE, LENGTH, WIDTH, tiny_config

# Four devices share them unevenly.
ROWS = 6
MOST_PARAMETERS = 10_000_000
SAMPLES, FRAMES = 1600, 32
# The settings that may give the size of a spectrum, and the models whose spectra have time as their last dimension.
BINS = ["num_mel_bins", "input_dim", "input_feat_per_channel", "feature_projection_input_dim"]
TIME_LAST = {
    "audioflamingo3",
    "glmasr",
    "moss_transcribe_diarize",
    "musicflamingo",
    "qwen2_audio",
    "qwen3_asr",
    "voxtral",
    "whisper",
}


@torch.no_grad()
def tiny_model(model_class, task):
    config = tiny_config(model_class, task)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    model = model_class(config)
    # A weight that starts at 0 hides the gradients of those before it, and one that starts at 1 its own misuse.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def without_dropout(model):
    """Some rates are in the model's code, and in no setting."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
    return model


def _text(config, lengths=(LENGTH, 7, LENGTH, 4, 9, 3)):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(FIRST_TOKEN, END_OF_TOKENS, mask.shape)
    padding = getattr(config.get_text_config(), "pad_token_id", None) or 0
    padded = {"input_ids": ids.masked_fill(~mask, padding), "attention_mask": mask.long()}
    return padded | {"labels": ids.masked_fill(~mask, -100)}


def _images(config):
    size = getattr(getattr(config, "vision_config", config), "image_size", IMAGE)
    size = size if isinstance(size, int) else size[0]
    return {"pixel_values": torch.randn(ROWS, 3, size, size), "labels": torch.randint(CLASSES, (ROWS,))}


def _unusual_batch(config, task):
    text, images = _text(config), _images(config) if task == "image" else {}
    match config.model_type:
        case "dia":
            codes = torch.randint(FIRST_TOKEN, END_OF_TOKENS, (ROWS, 8, config.decoder_config.num_channels))
            return text | {"decoder_input_ids": codes, "labels": codes.roll(-1, 1).transpose(1, 2).flatten(0, 1)}
        case "kyutai_speech_to_text":
            codes = torch.randint(END_OF_TOKENS, (ROWS, LENGTH, config.num_codebooks))
            return text | {"input_ids": torch.cat([text["input_ids"][..., None], codes], 2)}
        case "fsmt":
            target = _text(config)
            return text | {"decoder_input_ids": target["input_ids"], "labels": target["labels"].roll(-1, 1)}
        case "gemma4_assistant" | "gemma4_unified_assistant":
            keys = {kind: tuple(torch.randn(2, ROWS, 2, LENGTH, HEAD)) for kind in config.text_config.layer_types}
            step = {"inputs_embeds": torch.randn(ROWS, 1, 2 * WIDTH), "position_ids": torch.full((ROWS, 1), LENGTH)}
            return text | step | {"shared_kv_states": keys, "labels": text["labels"][:, :1]}
        case "git":
            return _images(config) | text
        case "imagegpt":
            return text | {"labels": images["labels"]}
        case "mllama_text_model":
            return text | {"cross_attention_states": torch.randn(ROWS, 5, WIDTH)}
        case "musicgen_decoder" | "musicgen_melody_decoder":
            codebooks = [_text(config) for _ in range(config.num_codebooks)]
            ids, labels = (torch.stack([each[key] for each in codebooks], 1) for key in ("input_ids", "labels"))
            return text | {"input_ids": ids.flatten(0, 1), "labels": labels.transpose(1, 2)}
        case "phi4_multimodal":
            sizes = torch.tensor([4, 3, 4, 2, 4, 1])
            text["input_ids"][torch.arange(LENGTH) < sizes[:, None]] = config.audio_config.audio_token_id
            spectra = torch.randn(ROWS, FRAMES, config.audio_config.input_size)
            return text | {"audio_input_features": spectra, "audio_embed_sizes": sizes}
        case "shieldgemma2":
            text["input_ids"] = functional.pad(text["input_ids"], (4, 0), value=config.image_token_index)
            text["attention_mask"] = functional.pad(text["attention_mask"], (4, 0), value=1)
            return text | images | {"labels": images["labels"] % 2}
        case "siglip2":
            shapes = torch.tensor([[3, 4], [2, 3], [4, 3], [2, 2], [3, 3], [1, 3]])
            mask = (torch.arange(LENGTH) < shapes.prod(1, keepdim=True)).long()
            patches = torch.randn(ROWS, LENGTH, 3 * config.vision_config.patch_size**2)
            return images | {"pixel_values": patches, "pixel_attention_mask": mask, "spatial_shapes": shapes}
        case "voxtral_realtime":
            frames = LENGTH * config.audio_length_per_tok
            return text | {"input_features": torch.randn(ROWS, config.audio_config.num_mel_bins, frames)}
    return None


def _find_setting(config, keys):
    parts = [part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)]
    found = [*(vars(config).get(key) for key in keys), *(_find_setting(part, keys) for part in parts)]
    return next(filter(None, found), None)


def _sound(model):
    """Waves or spectra of different lengths, with their mask, under the names that the model has for them."""
    config, names = model.config, inspect.signature(model.forward).parameters
    if "input_values" in names:
        key, length = "input_values", SAMPLES
        shape = (SAMPLES,) if config.is_encoder_decoder else (1, SAMPLES)
    else:
        key, length = "input_features", 100 if config.model_type == "qwen3_asr" else FRAMES
        bins = (_find_setting(config, BINS) or WIDTH) * (_find_setting(config, ["num_stacked_frames"]) or 1)
        shape = (bins, length) if config.model_type in TIME_LAST else (length, bins)
    mask = (torch.arange(length) < length * torch.tensor([1, 0.75, 1, 0.5, 0.9, 0.6])[:, None]).long()
    masks = [name for name in ("input_features_mask", "feature_attention_mask", "padding_mask") if name in names]
    if config.is_encoder_decoder:
        masks = ["attention_mask"]
    elif config.model_type.startswith("granite_speech"):
        masks = []  # its mask is of the encoder's results
    return {key: torch.randn(ROWS, *shape)} | dict.fromkeys(masks, mask)


@torch.no_grad()
def _vector_count(model, media):
    """How many vectors one row's image or sound becomes."""
    base = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    if model.config.model_type in ("musicflamingo", "qwen2_audio"):
        return int(base.audio_tower._get_feat_extract_output_lengths([*media.values()][-1].sum())[1])
    encode = base.get_image_features if "pixel_values" in media else base.get_audio_features
    return sum(part.numel() for part in encode(**media).pooler_output) // WIDTH


def _with_media(model, text, media, token):
    """Begins each row with a placeholder for each vector of its image or sound."""
    counts = [_vector_count(model, {key: t[row : row + 1] for key, t in media.items()}) for row in range(ROWS)]
    batch = dict(media)
    for key, placeholder in {"input_ids": token, "attention_mask": 1, "labels": -100}.items():
        rows = [functional.pad(row, (n, 0), value=placeholder) for row, n in zip(text[key], counts, strict=True)]
        batch[key] = pad_sequence(rows, batch_first=True, padding_value=int(text[key][-1, -1]))
    return batch


def make_batch(model, task):
    config, names = model.config, inspect.signature(model.forward).parameters
    if batch := _unusual_batch(config, task):
        return batch
    if task == "image":
        return _images(config)
    batch = _text(config)
    if task == "masked":
        batch["labels"][torch.rand(ROWS, LENGTH) < 0.5] = -100
    if config.is_encoder_decoder and task in ("seq2seq", "speech"):
        targets = {"labels": _text(config, (8, 10, 3, 10, 5, 6))["labels"]}
        if "pixel_values" in names:
            batch = _with_media(
                model, batch, {"pixel_values": _images(config.encoder)["pixel_values"]}, config.image_token_index
            )
        return (_sound(model) if task == "speech" else batch) | targets
    if any(name.endswith(("encoder_attn", "cross_attn")) for name, _ in model.named_modules()):
        return batch | (
            {"encoder_hidden_states": torch.randn(ROWS, 5, WIDTH)} if "encoder_hidden_states" in names else {}
        )
    if "pixel_values" in names and getattr(config, "vision_config", None):
        pixels = _images(config)["pixel_values"]
        pixels = pixels[:, None] if "pixel_attention_mask" in names else pixels  # a row may have several images
        return _with_media(model, batch, {"pixel_values": pixels}, config.image_token_id)
    if task != "causal" and {"input_features", "input_values"} & set(names):
        return _with_media(model, batch, _sound(model), config.audio_token_id)
    return batch


def loss_of(model, batch):
    """The model's own, if it has one."""
    if "labels" in inspect.signature(model.forward).parameters and model.config.model_type != "shieldgemma2":
        return model(**batch).loss
    output = model(**{key: value for key, value in batch.items() if key != "labels"})
    logits = output.get("logits", output[0])
    return functional.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())
