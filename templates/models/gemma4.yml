decoder_block: gemma4
other_blocks: [gemma4_small]
transformers_class: Gemma4ForCausalLM
implies: {
  mlp_activations: [gelu, linear], use_post_attn_norm: true, use_post_ffw_norm: true, v_norm_with_scale: false,
  normalize_embedding_logits: true, dropout_type: mlp,
}
spellings: {num_experts_per_tok: [top_k_experts]}
default: {
  model_type: gemma4_text, hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 60, num_attention_heads: 32,
  num_key_value_heads: 16, head_dim: 256, global_head_dim: 512, num_global_key_value_heads: 4, attention_k_eq_v: true,
  vocab_size: 262144, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, sliding_window: 1024,
  final_logit_softcapping: 30.0, hidden_size_per_layer_input: 0, tie_word_embeddings: true,
  rope_parameters: {
    sliding_attention: {rope_type: default, rope_theta: 10000.0},
    full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.25},
  },
}
presets:
  gemma4-e2b: {
    hidden_size: 1536, intermediate_size: 6144, num_hidden_layers: 35, num_attention_heads: 8, num_key_value_heads: 1,
    num_global_key_value_heads: null, attention_k_eq_v: false, max_position_embeddings: 131072, sliding_window: 512,
    hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, num_kv_shared_layers: 20,
    use_double_wide_mlp: true,
    layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention],
  }
  gemma4-e4b: {
    hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 42, num_attention_heads: 8, num_key_value_heads: 2,
    num_global_key_value_heads: null, attention_k_eq_v: false, max_position_embeddings: 131072, sliding_window: 512,
    hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, num_kv_shared_layers: 18,
  }
  gemma4-26b: {
    hidden_size: 2816, intermediate_size: 2112, num_hidden_layers: 30, num_attention_heads: 16, num_key_value_heads: 8,
    num_global_key_value_heads: 2, enable_moe_block: true, num_experts: 128, top_k_experts: 8,
    moe_intermediate_size: 704,
  }
  gemma4-31b: {}
tiny:
  gemma4-experts: {
    head_dim: 8, global_head_dim: 16, num_global_key_value_heads: 1, attention_k_eq_v: true, sliding_window: 5,
    hidden_size_per_layer_input: 0, enable_moe_block: true, num_experts: 5, top_k_experts: 2, moe_intermediate_size: 16,
    final_logit_softcapping: 4.0,
  }
  gemma4-small: {
    num_hidden_layers: 5, head_dim: 8, global_head_dim: 16, sliding_window: 5, hidden_size_per_layer_input: 8,
    vocab_size_per_layer_input: 96, num_kv_shared_layers: 3, use_double_wide_mlp: true,
    layer_types: [sliding_attention, full_attention, sliding_attention, sliding_attention, full_attention],
  }
