decoder_block: gemma2
transformers_class: Gemma2ForCausalLM
implies: {
  mlp_activations: [gelu, linear], use_post_attn_norm: true, use_post_ffw_norm: true, normalize_embedding_logits: true,
}
in_maxtext: {vocab_size: 256128}
layers_per_block: 2
default: {
  model_type: gemma2, hidden_size: 2304, intermediate_size: 9216, num_hidden_layers: 26, num_attention_heads: 8,
  num_key_value_heads: 4, head_dim: 256, vocab_size: 256000, max_position_embeddings: 8192, rms_norm_eps: 1.0e-6,
  rope_theta: 10000.0, query_pre_attn_scalar: 256, sliding_window: 4096, attn_logit_softcapping: 50.0,
  final_logit_softcapping: 30.0, tie_word_embeddings: true,
}
presets:
  gemma2-2b: {}
  gemma2-9b: {
    hidden_size: 3584, intermediate_size: 14336, num_hidden_layers: 42, num_attention_heads: 16, num_key_value_heads: 8,
  }
  gemma2-27b: {
    hidden_size: 4608, intermediate_size: 36864, num_hidden_layers: 46, num_attention_heads: 32,
    num_key_value_heads: 16, head_dim: 128, query_pre_attn_scalar: 144,
  }
tiny:
  gemma2: {
    num_hidden_layers: 5, sliding_window: 5, query_pre_attn_scalar: 12, attn_logit_softcapping: 2.0,
    final_logit_softcapping: 4.0,
  }
