decoder_block: qwen3_5_dense
other_blocks: [qwen3_5]
transformers_class: Qwen3_5ForCausalLM
implies: {dropout_type: mlp}
default: {
  model_type: qwen3_5_text, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 64, num_attention_heads: 24,
  num_key_value_heads: 4, head_dim: 256, vocab_size: 248320, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6,
  rope_theta: 10000000.0, partial_rotary_factor: 0.25, full_attention_interval: 4, linear_conv_kernel_dim: 4,
  linear_num_key_heads: 16, linear_num_value_heads: 48, linear_key_head_dim: 128, linear_value_head_dim: 128,
  tie_word_embeddings: false,
}
presets:
  qwen3.8-27b: {}
tiny:
  qwen3_5: {
    full_attention_interval: 3, attention_bias: true, rms_norm_eps: 1.0e-3,
    rope_parameters: {rope_type: default, partial_rotary_factor: 0.5, mrope_section: [2, 1, 1]},
  }
