decoder_block: mixtral
transformers_class: MixtralForCausalLM
sizes_suffice: true
spellings: {base_moe_mlp_dim: [intermediate_size]}
default: {
  model_type: mixtral, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, head_dim: 128, vocab_size: 32000, max_position_embeddings: 32768, rms_norm_eps: 1.0e-5,
  rope_theta: 1000000.0, num_local_experts: 8, num_experts_per_tok: 2, tie_word_embeddings: false,
}
presets:
  mixtral-8x7b: {}
  mixtral-8x22b: {
    hidden_size: 6144, intermediate_size: 16384, num_hidden_layers: 56, num_attention_heads: 48, vocab_size: 32768,
    max_position_embeddings: 65536,
  }
tiny:
  mixtral: {num_local_experts: 5, sliding_window: 9}
