"""Tiny random transformers models, and inputs for them. Nothing is downloaded."""

import copy

import torch
import transformers
from transformers import AutoConfig

# Each config takes those of these that it has.
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size attention_hidden_size true_hidden_size "
    "intra_bottleneck_size word_embed_proj_dim projection_dim projection_size output_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "max_source_positions max_target_positions embed_dim moe_hidden_size expert_ffn_hidden_size "
    "shared_intermediate_size feature_size mask_feature_size conv_dim mask_dim",
    128: "intermediate_size intermediate_size_mlp ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size first_dense_intermediate_size encoder_feedforward_dim dim_feedforward",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok moe_topk resampler_depth",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts resampler_n_heads resampler_n_latents",
    16: "head_dim d_kv resampler_head_dim num_queries",
    256: "vocab_size max_position_embeddings n_positions",
    32: "image_size",
    8: "patch_size num_mel_bins",
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
CONV = {"conv_dim": (32, 32), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 16}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}

CAUSAL = {
    **{
        name: {}
        for name in "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 openai-gpt gpt_neox "  # noqa: SIM905
        "gpt_bigcode opt bloom falcon mpt olmo2 granite cohere starcoder2 stablelm smollm3 glm4 mamba "
        "falcon_mamba mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe gpt_oss llama4_text".split()
    },
    "gptj": {"rotary_dim": 8},
    "rwkv": {"rescale_every": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma4_text": {
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 32,
        "global_head_dim": 16,
    },
    "ergo": {"num_experts_per_tok": 4},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "longcat_flash": LATENT | {"num_layers": 1, "zero_expert_num": 2},
    "deepseek_v4": {"num_key_value_heads": 1, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32},
    "jetmoe": {"kv_channels": 16},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 16,
        "chunk_size": 8,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
MASKED = {name: {} for name in ("bert", "roberta", "distilbert", "albert", "electra")}
MASKED |= {"deberta-v2": {}, "modernbert": {}, "mobilebert": {"num_hidden_layers": 4, "embedding_size": 32}}
SEQ2SEQ = {"t5": {}, "mt5": {}, "bart": {}, "switch_transformers": {"num_sparse_encoder_layers": 1}}
SEQ2SEQ |= {"nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "num_experts": 2}}
VISION = {name: {} for name in ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")}
VISION |= {"siglip2_vision_model": {"num_patches": 16}}
AUDIO = {"wavlm": CONV, "hubert": CONV}


def _tokens():
    return torch.randint(3, 256, (2, 12), generator=torch.Generator().manual_seed(1))


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _picture(size=32):
    return {"pixel_values": _noise(2, 3, size, size)}


def _text_and_pictures():
    """Four tokens, between two that mark its start and end, stand for each picture."""
    ids = _tokens().clamp(max=252)
    ids[:, 1:7] = torch.tensor([253, 255, 255, 255, 255, 254])
    return {"input_ids": ids} | _picture()


def _episodes():
    steps = {"states": _noise(2, 4, 17), "actions": _noise(2, 4, 4), "returns_to_go": _noise(2, 4, 1)}
    return steps | {"timesteps": torch.arange(4).expand(2, 4)}


def _sized(name, **settings):
    defaults = vars(AutoConfig.for_model(name))
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()} | TOKENS
    return {key: size for key, size in sizes.items() if key in defaults} | {"model_type": name} | settings


SWIN = {"model_type": "swin", "embed_dim": 16, "depths": [1] * 4, "num_heads": [2] * 4, "window_size": 2}
SWIN |= {"out_indices": [1, 2, 3, 4]}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
EYE = TOWER | {"image_size": 32, "patch_size": 8}
FOLDING = {"num_blocks": 1, "sequence_state_dim": 64, "pairwise_state_dim": 32, "max_recycles": 1}
FOLDING |= {"structure_module": {"sequence_dim": 64, "pairwise_dim": 32, "resnet_dim": 32, "num_blocks": 1}}
OTHERS = {
    "imagegpt": ({}, "ImageGPTForCausalImageModeling", lambda: {"input_ids": _tokens()}),
    "muse_spark_text": ({}, "MuseSparkTextModel", lambda: {"input_ids": _tokens()}),
    "clvp_decoder": ({}, "ClvpModel", lambda: {"input_ids": _tokens()}),
    "decision_transformer": ({}, "DecisionTransformerModel", _episodes),
    "wav2vec2": (
        CONV | {"tdnn_dim": (32,) * 5, "xvector_output_dim": 32},
        "Wav2Vec2ForXVector",
        lambda: {"input_values": _noise(2, 400)},
    ),
    "detr": ({"backbone_config": RESNET}, "DetrForObjectDetection", _picture),
    "mask2former": ({"backbone_config": SWIN, "hidden_dim": 64}, "Mask2FormerModel", lambda: _picture(64)),
    "oneformer": (
        {"backbone_config": SWIN, "hidden_dim": 64, "task_seq_len": 12},
        "OneFormerModel",
        lambda: _picture(64) | {"task_inputs": _tokens()},
    ),
    "bridgetower": (
        {
            "text_config": TOWER | {"vocab_size": 256},
            "vision_config": {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
        },
        "BridgeTowerModel",
        _text_and_pictures,
    ),
    "phi4_multimodal_vision": ({}, "Phi4MultimodalVisionModel", _picture),
    "idefics": (
        {"additional_vocab_size": 2, "vision_config": EYE | {"embed_dim": 64}},
        "IdeficsForVisionText2Text",
        lambda: {
            "input_ids": _tokens(),
            "pixel_values": _noise(2, 1, 3, 32, 32),
            "image_attention_mask": torch.ones(2, 12, 1, dtype=torch.bool),
        },
    ),
    "idefics2": (
        {
            "text_config": _sized("mistral"),
            "vision_config": EYE,
            "perceiver_config": {
                "hidden_size": 64,
                "resampler_n_latents": 4,
                "resampler_n_heads": 4,
                "resampler_head_dim": 16,
            },
            "image_token_id": 255,
        },
        "Idefics2ForConditionalGeneration",
        lambda: _text_and_pictures() | {"pixel_values": _noise(2, 1, 3, 32, 32)},
    ),
    "aria": (
        {
            "text_config": _sized("aria_text"),
            "vision_config": _sized("idefics3_vision"),
            "projector_patch_to_query_dict": {16: 4},
            "image_token_index": 255,
        },
        "AriaForConditionalGeneration",
        _text_and_pictures,
    ),
    "ovis2_5": (
        {
            "text_config": _sized("qwen3"),
            "vision_config": EYE | {"vocab_size": 64, "window_size": 32},
            "image_token_id": 255,
            "image_start_token_id": 253,
            "image_end_token_id": 254,
        },
        "Ovis2_5ForConditionalGeneration",
        lambda: (
            _text_and_pictures()
            | {"pixel_values": _noise(32, 192), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        ),
    ),
    "esm": (
        {
            "vocab_size": 33,
            "is_folding_model": True,
            "position_embedding_type": "rotary",
            "esmfold_config": {"trunk": FOLDING, "fp16_esm": False},
        },
        "EsmForProteinFolding",
        lambda: {"input_ids": _tokens() % 20},
    ),
}
KINDS = [
    *(({name: settings}, model_class, inputs) for name, (settings, model_class, inputs) in OTHERS.items()),
    (CAUSAL, "AutoModelForCausalLM", lambda: {"input_ids": _tokens()}),
    (MASKED, "AutoModelForMaskedLM", lambda: {"input_ids": _tokens()}),
    (SEQ2SEQ, "AutoModelForSeq2SeqLM", lambda: {"input_ids": _tokens(), "decoder_input_ids": _tokens()}),
    (VISION, "AutoModel", _picture),
    (AUDIO, "AutoModel", lambda: {"input_values": _noise(2, 400)}),
    (
        {"whisper": {}},
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": _noise(2, 8, 128), "decoder_input_ids": _tokens()},
    ),
]
ARCHITECTURES = [name for names, _, _ in KINDS for name in names]


def _kind(name):
    return next(kind for kind in KINDS if name in kind[0])


def tiny_model(name, **settings):
    """A float32 model of the transformers `model_type`, in eval mode. `settings` go to its config."""
    specials, class_name, _ = _kind(name)
    model_class = getattr(transformers, class_name)
    config = AutoConfig.for_model(**copy.deepcopy(_sized(name, **specials[name] | settings)))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(model_class, "from_config", model_class)(config).eval()
        for key, parameter in model.named_parameters():
            if key.endswith("bias") and not parameter.any():  # zeros would hide a dropped bias
                parameter.detach().normal_(std=0.02)
            elif key.endswith("in_proj_weight"):  # some start so large that the softmax is one-hot
                torch.nn.init.xavier_uniform_(parameter)
    return model


def tiny_inputs(name):
    if name == "siglip2_vision_model":
        return {
            "pixel_values": _noise(2, 16, 192),
            "pixel_attention_mask": torch.ones(2, 16, dtype=torch.long),
            "spatial_shapes": torch.tensor([[4, 4], [4, 4]]),
        }
    return _kind(name)[2]()


def run(model, name):
    """The logits or the hidden states, and the pooled output where there is one, as one flat tensor."""
    with torch.no_grad():
        output = model(**tiny_inputs(name))
    names = (
        "logits",
        "last_hidden_state",
        "pooler_output",
        "transformer_decoder_last_hidden_state",
        "transformer_decoder_mask_predictions",
        "s_s",
    )
    return torch.cat([output[key].flatten() for key in names if key in output])
