decoder_block: envy
transformers_class: ""
peer: MaxText's envy block
sizes_suffice: true
implies: {use_post_ffw_norm: true, inhomogeneous_layer_cycle_interval: 2, normalize_embedding_logits: true}
default: {
  model_type: envy, hidden_size: 1536, intermediate_size: 6144, num_hidden_layers: 12, num_attention_heads: 12,
  num_key_value_heads: 12, head_dim: 128, vocab_size: 32768, rms_norm_eps: 1.0e-5, rope_theta: 500000.0,
  use_qk_norm: true, num_experts: 128, num_experts_per_tok: 1, moe_intermediate_size: 6144,
  interleave_moe_layer_step: 2, tie_word_embeddings: true,
}
presets:
  envy-test: {
    hidden_size: 8, intermediate_size: 16, num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2,
    vocab_size: 32, num_experts: 8, moe_intermediate_size: 16,
  }
  envy-switch-base: {}
  envy-switch-large: {
    hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 24, num_attention_heads: 16, num_key_value_heads: 16,
    moe_intermediate_size: 8192,
  }
  envy-switch-xxl: {
    hidden_size: 8192, intermediate_size: 20480, num_hidden_layers: 24, num_attention_heads: 64, num_key_value_heads: 8,
    num_experts: 64, moe_intermediate_size: 20480,
  }
tiny:
  envy: {num_hidden_layers: 5, interleave_moe_layer_step: 2, tie_word_embeddings: true}
