"""Tiny random transformers models, and inputs for them. Nothing is downloaded."""

import torch
import transformers
from transformers import AutoConfig

# Each config takes those of these that it has.
SIZES = {
    64: "hidden_size d_model n_embd dim embedding_size attention_hidden_size true_hidden_size "
    "intra_bottleneck_size word_embed_proj_dim projection_dim projection_size output_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "max_source_positions max_target_positions",
    128: "intermediate_size intermediate_size_mlp ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv",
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
AUDIO = {"wav2vec2": CONV, "wavlm": CONV, "hubert": CONV}


def _tokens():
    return torch.randint(3, 256, (2, 12), generator=torch.Generator().manual_seed(1))


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


KINDS = [
    (CAUSAL, "AutoModelForCausalLM", lambda: {"input_ids": _tokens()}),
    (MASKED, "AutoModelForMaskedLM", lambda: {"input_ids": _tokens()}),
    (SEQ2SEQ, "AutoModelForSeq2SeqLM", lambda: {"input_ids": _tokens(), "decoder_input_ids": _tokens()}),
    (VISION, "AutoModel", lambda: {"pixel_values": _noise(2, 3, 32, 32)}),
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
    specials, auto_class, _ = _kind(name)
    defaults = vars(AutoConfig.for_model(name))
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()} | TOKENS
    sizes = {key: size for key, size in sizes.items() if key in defaults}
    config = AutoConfig.for_model(name, **(sizes | specials[name] | settings))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(config).eval()
        for key, parameter in model.named_parameters():
            if key.endswith("bias") and not parameter.any():  # zeros would hide a dropped bias
                parameter.detach().normal_(std=0.02)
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
    names = ("logits", "last_hidden_state", "pooler_output")
    return torch.cat([output[key].flatten() for key in names if key in output])
