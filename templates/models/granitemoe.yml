decoder_block: granitemoe
transformers_class: GraniteMoeForCausalLM
spellings: {base_moe_mlp_dim: [intermediate_size]}
default: {
  model_type: granitemoe, hidden_size: 1024, intermediate_size: 512, num_hidden_layers: 24, num_attention_heads: 16,
  num_key_value_heads: 8, vocab_size: 49155, max_position_embeddings: 4096, rms_norm_eps: 1.0e-6, rope_theta: 10000.0,
  num_local_experts: 32, num_experts_per_tok: 8, embedding_multiplier: 12.0, attention_multiplier: 0.015625,
  residual_multiplier: 0.22, logits_scaling: 6.0, tie_word_embeddings: true,
}
presets:
  granite-3.0-1b-a400m: {}
tiny:
  granitemoe: {embedding_multiplier: 3.0, attention_multiplier: 0.2, residual_multiplier: 0.4, logits_scaling: 1.5}
