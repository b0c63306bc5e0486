"""Makes a tiny configuration of any architecture in transformers.

It is the architecture's default one, with sizes chosen by the names of their settings. It keeps a layer of
each kind, and has no dropout or other noise.
"""

import copy
import dataclasses
import re

import transformers

VOCABULARY, CLASSES, IMAGE, LENGTH = 99, 5, 32, 12
WIDTH, HEADS, HEAD = 32, 4, 8
# Ordinary tokens lie between these. The special ones are below and above them.
FIRST_TOKEN, END_OF_TOKENS = 4, 60

# The first pattern that matches a setting's whole name gives its largest value.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|dim|emb_dim|word_embed_proj_dim|lru_width|d_latents": WIDTH,
    r"(attention|encoder|decoder|audio|projector|pooler|backbone|downsample|cross|output)_hidden_size": WIDTH,
    r"((in|out)put_)?embedding_(size|dim)|entity_emb_size|.*_embed_dim|projection_(dim|size)|output_dim": WIDTH,
    r".*(conv|output|out)_channels?|class_expand|pooler_output_size|intra_bottleneck_size": WIDTH,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|feed_forward_size|(mlp|hidden)_dim": 48,
    r"(.*_)?num_(key_value|kv)_heads|num_query_groups|linear_num_key_heads|num_global_key_value_heads": 2,
    r"(.*_)?attention_heads|n_heads?|num_heads|(linear|index|indexer)_(n|num)(_value)?_heads": HEADS,
    r"qk_head_dim|(index|indexer|global)_head_dim": 2 * HEAD,
    r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": HEAD,
    r"rotary_dim|d_rel|time_step_rank|mamba_dt_rank": 4,
    r".*_rank|hc_lowrank|router_hidden_size|hidden_size_per_layer_input|prompt_mid_dim|num_latents|embed_dim": 16,
    r"(mamba_d|ssm)_state(_size)?|state_size|(mamba_)?chunk_size|num_filters|mamba_(n_heads|num_heads|d_head)": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_(tok|token)|moe_topk|moe_k|top_k_experts|n_group|hc_sinkhorn_iters": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_window(_size)?|local_attention|attention_chunk_size|index_topk": 6,
    r"max_(.*_)?position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 64,
    r"max_source_positions|num_mel_bins|input_feat_per_channel": 16,
    r"image_size": IMAGE,
}
DEPTH = re.compile(
    r"(.*_)?num_(hidden_|encoder_|decoder_)?layers|n_layers?|(.*_)?(en|de)coder_layers|num_blocks|depth"
    r"|num_layers_per_stack|num_timestamp_prediction_layers|num_self_attends_per_block"
)
STAGE_DEPTHS = re.compile(r"depths?|block_sizes|n_attn_blocks|num_block_repeats|stage_num(_blocks|b_of_layers)")
STAGE_WIDTHS = re.compile(r"(neck_)?hidden_sizes|embed_dims?|conv_dim|base_attn_unit_dims|stage_\w+_channels")
NOISE = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|drop_connect|drop_rate|jitter|mask_\w+_prob|vae_std).*")
TOKEN = re.compile(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index")

_ATTENTIONS = ["sliding_attention", "full_attention"]
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": 2 * _ATTENTIONS, "num_kv_shared_layers": 2}
_ASSISTANT = {
    "backbone_hidden_size": WIDTH,
    "num_centroids": 11,
    "centroid_intermediate_top_k": 2,
    "text_config": {"num_hidden_layers": 2, "layer_types": _ATTENTIONS, "num_kv_shared_layers": 2}
    | {"hidden_size": WIDTH, "intermediate_size": 48, "vocab_size": VOCABULARY, "num_attention_heads": HEADS}
    | {"num_key_value_heads": 2, "head_dim": HEAD, "global_head_dim": HEAD},
}
_T5 = {"decoder_start_token_id": 0}
_SWIN = {"embed_dim": 12, "window_size": 2, "image_size": 64}
_PYRAMID = {"num_attention_heads": [1, 2, 2, 4], "image_size": 64}
_FOUR_FRAMES = {"audio_config": {"intermediate_size": 4 * WIDTH}}
_GRANITE_SPEECH = {"encoder_config": {"hidden_dim": WIDTH, "context_size": 8}}
_CODEC = {"downsampling_ratios": [8, 10], "depths": [1, 1, 1]}
_SMALL_PATCHES = {"vision_config": {"patch_size": 4}}
_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 1e4}

# By model type or class, what the names of the settings do not tell.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"block_size": 1, "num_random_blocks": 1},
    "bit": {"num_groups": 2},
    "blt": {"use_cache": False},
    "cohere_asr": {"decoder_start_token_id": 1},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _LOCAL_ROPE | {"mrope_section": [2, 1, 1]}}},
    "cvt": {"num_heads": [1, 2, 4], "depth": [1, 2, 3], "drop_path_rate": [0.0] * 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "donut-swin": _SWIN,
    "dory": {"num_hidden_layers": 4, "layer_types": 2 * _ATTENTIONS, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 2 * HEAD, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
    | {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16, "swa_head_dim": 2 * HEAD}
    | {"swa_qk_nope_head_dim": HEAD, "swa_v_head_dim": HEAD},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 1.0, "hidden_dim": 128, "image_size": 64},
    "encoder-decoder": {"decoder_start_token_id": 1, "pad_token_id": 0},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 3},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": [0]},
    "focalnet": {"hidden_sizes": [32, 64, 128, 128]},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 48},
    "gemma4_assistant": _ASSISTANT
    | {
        "text_config": _ASSISTANT["text_config"]
        | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "gemma4_unified_assistant": _ASSISTANT,
    "gemma4_text": {"global_head_dim": 2 * HEAD, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "glmasr": _FOUR_FRAMES,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "granite_speech": _GRANITE_SPEECH,
    "granite_speech_plus": _GRANITE_SPEECH,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {"stem_channels": [3, 8, 16], "stage_in_channels": [16, 16, 32, 48], "image_size": 64},
    "hiera": {"image_size": [64, 64]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": {"num_hidden_layers": 4, "layer_types": 2 * ["hybrid_sliding", "hybrid"]}
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "mlp_only_layers": [0], "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", *2 * ["indexed_attention"]], "index_layers": [1]}
    | {"kv_source_layers": [0, 1, 1]},
    "kyutai_speech_to_text": {"num_codebooks": 2},
    "levit": {"image_size": 64, "num_attention_heads": [2, 2, 4], "key_dim": [8, 8, 8]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD},
    "longt5": _T5 | {"local_radius": 3},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimi": {"upsample_groups": WIDTH, "codebook_size": 64, "num_quantizers": 8},
    "ministral": {"head_dim": HEAD},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "mobilebert": {"embedding_size": 16},
    "mobilenet_v1": {"depth_multiplier": 0.125, "image_size": 64},
    "mobilenet_v2": {"depth_multiplier": 0.125, "image_size": 64, "finegrained_output": False},
    "mobilevit": {"image_size": 64},
    "mobilevitv2": {"width_multiplier": 0.25, "image_size": 64},
    "modernvbert": _SMALL_PATCHES,
    "moonshine": {"pad_token_id": 0, "encoder_num_key_value_heads": HEADS, "decoder_num_key_value_heads": HEADS},
    "moonshine_streaming": {"num_key_value_heads": HEADS, "decoder_start_token_id": 1},
    "musicgen_decoder": {"num_codebooks": 2},
    "musicgen_melody_decoder": {"num_codebooks": 2},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "neomme": {"head_dim": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "perceiver": {"max_position_embeddings": LENGTH, "num_self_attention_heads": 4, "num_cross_attention_heads": 1},
    "PerceiverForImageClassificationConvProcessing": {"d_model": 322},
    "PerceiverForImageClassificationFourier": {"d_model": 261},
    "pop2piano": _T5,
    "pp_lcnet": {"scale": 0.25, "image_size": 64},
    "pvt": _PYRAMID,
    "pvt_v2": _PYRAMID,
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
    | {"indexer_budget": 6, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local", "lsh"], "axial_pos_shape": [3, 4], "axial_pos_embds_dim": [8, 24]}
    | {"local_attn_chunk_length": 4, "lsh_attn_chunk_length": LENGTH},
    "regnet": {"groups_width": 8},
    "segformer": _PYRAMID,
    "shieldgemma2": {"mm_tokens_per_image": 4, "yes_token_index": 5, "no_token_index": 6},
    "speech-encoder-decoder": {"decoder_start_token_id": 1, "pad_token_id": 0},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "switch_transformers": _T5 | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": _T5,
    "t5gemma2_encoder": {"mm_tokens_per_image": 4},
    "textnet": {"image_size": [64, 64], "stem_out_channels": 16},
    "ultravbert": _SMALL_PATCHES,
    "vibevoice_acoustic_tokenizer": _CODEC,
    "vibevoice_acoustic_tokenizer_encoder": _CODEC,
    "voxtral": _FOUR_FRAMES | {"audio_token_id": END_OF_TOKENS},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "chunk_size": 4, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": 2 * ["linear_attention", "hybrid"]}
    | {"attention_hidden_size": None, "attention_head_dim": None},
}


def _shrunk(key, value):
    """A setting's new value, or None if its name does not tell."""
    if isinstance(value, transformers.PreTrainedConfig):
        return _settings(value) | ({"model_type": value.model_type} if value.model_type else {})
    if isinstance(value, float):
        return 0.0 if NOISE.fullmatch(key) else None
    if isinstance(value, list | tuple):
        if STAGE_DEPTHS.fullmatch(key):
            return [min(depth, 2) for depth in value]
        return [16 * (stage + 1) for stage in range(len(value))] if STAGE_WIDTHS.fullmatch(key) else None
    if type(value) is not int:
        return None
    if TOKEN.fullmatch(key) and value >= FIRST_TOKEN:
        return END_OF_TOKENS + value % (VOCABULARY - END_OF_TOKENS)
    if DEPTH.fullmatch(key):
        return min(value, 2)
    return next((min(value, size) for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)


def _fewer_layers(values):
    """Of the settings with an entry for each layer, keeps the first layer of each kind, and at least two."""
    depth = values.get("num_hidden_layers")
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth}
    lists = {key: value for key, value in lists.items() if value != list(range(depth))}
    if not lists:
        return {}
    first = {repr([value[index] for value in lists.values()]): index for index in reversed(range(depth))}
    kept = sorted(first.values())[:4] if len(first) > 1 else sorted({0, depth - 1})
    return {key: [value[index] for index in kept] for key, value in lists.items()} | {
        "num_hidden_layers": len(kept)
    }


def _settings(config):
    """The arguments that make a tiny form of a configuration."""
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    values = {key: vars(config).get(config.attribute_map.get(key, key)) for key in defaults}
    settings = {}
    for key, value in values.items():
        if (shrunk := _shrunk(key, value)) is not None:
            settings[key] = shrunk
        elif value is not None and defaults[key] not in (None, dataclasses.MISSING, value):
            settings[key] = value  # an outer configuration chose it; what has no default is derived again
    if values.get("num_key_value_heads") and values["num_key_value_heads"] == values.get("num_attention_heads"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return _merged(settings | _fewer_layers(values), SPECIAL.get(config.model_type, {}))


def _merged(settings, changes):
    merged = dict(settings)
    for key, value in copy.deepcopy(changes).items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(key), dict)
        merged[key] = _merged(settings[key], value) if is_nested else value
    return merged


def tiny_config(model_class, task):
    config_class = model_class.config_class
    # This one refuses its own defaults.
    settings = SPECIAL["gemma4_assistant"] if config_class.model_type == "gemma4_assistant" else None
    settings = _merged(settings or _settings(config_class()), SPECIAL.get(model_class.__name__, {}))
    if task == "causal" and any(field.name == "is_decoder" for field in dataclasses.fields(config_class)):
        settings["is_decoder"] = True
    return config_class(**copy.deepcopy(settings) | ({"num_labels": CLASSES} if task == "image" else {}))
