decoder_block: mistral
transformers_class: MistralForCausalLM
sizes_suffice: true
default: {
  model_type: mistral, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, head_dim: 128, vocab_size: 32000, max_position_embeddings: 32768, rms_norm_eps: 1.0e-5,
  rope_theta: 1000000.0, sliding_window: null, tie_word_embeddings: false,
}
presets:
  mistral-7b: {}
tiny:
  mistral: {sliding_window: 5}
