decoder_block: gemma3
transformers_class: Gemma3ForCausalLM
implies: {
  mlp_activations: [gelu, linear], use_post_attn_norm: true, use_post_ffw_norm: true, normalize_embedding_logits: true,
}
in_maxtext: {vocab_size: 262144}
default: {
  model_type: gemma3_text, hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 34, num_attention_heads: 8,
  num_key_value_heads: 4, head_dim: 256, vocab_size: 262208, max_position_embeddings: 131072, rms_norm_eps: 1.0e-6,
  rope_theta: 1000000.0, rope_local_base_freq: 10000.0, rope_scaling: {rope_type: linear, factor: 8.0},
  query_pre_attn_scalar: 256, sliding_window: 1024, tie_word_embeddings: true,
}
presets:
  gemma3-1b: {
    hidden_size: 1152, intermediate_size: 6912, num_hidden_layers: 26, num_attention_heads: 4, num_key_value_heads: 1,
    vocab_size: 262144, max_position_embeddings: 32768, rope_scaling: null, sliding_window: 512,
  }
  gemma3-4b: {}
  gemma3-12b: {
    hidden_size: 3840, intermediate_size: 15360, num_hidden_layers: 48, num_attention_heads: 16, num_key_value_heads: 8,
  }
  gemma3-27b: {
    hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 62, num_attention_heads: 32,
    num_key_value_heads: 16, head_dim: 128, query_pre_attn_scalar: 168,
  }
tiny:
  gemma3: {
    num_hidden_layers: 5, sliding_window_pattern: 2, sliding_window: 5, query_pre_attn_scalar: 12, rope_theta: 1000.0,
    rope_local_base_freq: 100.0, rope_scaling: {rope_type: linear, factor: 8.0},
  }
