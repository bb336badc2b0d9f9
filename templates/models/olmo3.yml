decoder_block: olmo3
transformers_class: Olmo3ForCausalLM
implies: {use_qk_norm: true}
in_maxtext: {rope_scaling_in_every_layer: true}
default: {
  model_type: olmo3, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, head_dim: 128, vocab_size: 100278, max_position_embeddings: 65536, rms_norm_eps: 1.0e-6,
  rope_theta: 500000.0, rope_scaling: {rope_type: yarn, factor: 8.0, original_max_position_embeddings: 8192},
  sliding_window: 4096, tie_word_embeddings: false,
}
presets:
  olmo3-7b: {}
  olmo3-7b-pt: {max_position_embeddings: 8192, rope_scaling: null}
  olmo3-32b: {
    hidden_size: 5120, intermediate_size: 27648, num_hidden_layers: 64, num_attention_heads: 40, num_key_value_heads: 8,
  }
tiny:
  olmo3: {
    num_hidden_layers: 5, sliding_window: 5, max_position_embeddings: 256,
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 64},
  }
