decoder_block: gemma
transformers_class: GemmaForCausalLM
implies: {mlp_activations: [gelu, linear], normalize_embedding_logits: true}
in_maxtext: {vocab_size: 256128}
default: {
  model_type: gemma, hidden_size: 2048, intermediate_size: 16384, num_hidden_layers: 18, num_attention_heads: 8,
  num_key_value_heads: 1, head_dim: 256, vocab_size: 256000, max_position_embeddings: 8192, rms_norm_eps: 1.0e-6,
  rope_theta: 10000.0, tie_word_embeddings: true,
}
presets:
  gemma-2b: {}
  gemma-7b: {
    hidden_size: 3072, intermediate_size: 24576, num_hidden_layers: 28, num_attention_heads: 16,
    num_key_value_heads: 16,
  }
tiny:
  gemma: {num_key_value_heads: 1}
