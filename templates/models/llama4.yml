decoder_block: llama4
transformers_class: Llama4ForCausalLM
implies: {shared_experts: 1, temperature_tuning: true}
spellings: {base_mlp_dim: [intermediate_size_mlp], base_moe_mlp_dim: [intermediate_size]}
default: {
  model_type: llama4_text, hidden_size: 5120, intermediate_size: 8192, intermediate_size_mlp: 16384,
  num_hidden_layers: 48, num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, vocab_size: 202048,
  max_position_embeddings: 262144, rms_norm_eps: 1.0e-5, rope_theta: 500000.0, num_local_experts: 16,
  num_experts_per_tok: 1, interleave_moe_layer_step: 1, no_rope_layer_interval: 4, attention_chunk_size: 8192,
  use_qk_norm: true, tie_word_embeddings: false,
}
presets:
  llama4-17b-16e:
    rope_scaling: {
      rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
      original_max_position_embeddings: 8192,
    }
  llama4-17b-128e: {num_local_experts: 128, interleave_moe_layer_step: 2, use_qk_norm: false}
tiny:
  llama4: {
    num_hidden_layers: 5, intermediate_size_mlp: 40, interleave_moe_layer_step: 2, no_rope_layer_interval: 2,
    attention_chunk_size: 12, floor_scale: 8,
  }
