decoder_block: qwen2
transformers_class: Qwen2ForCausalLM
sizes_suffice: true
text_half_types: [qwen2_vl_text, qwen2_5_vl_text]  # On text alone, their three rotary sections are the plain ones.
implies: {attention_bias: true, dropout_type: mlp}
default: {
  model_type: qwen2, hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28, num_attention_heads: 28,
  num_key_value_heads: 4, head_dim: 128, vocab_size: 152064, max_position_embeddings: 32768, rms_norm_eps: 1.0e-6,
  rope_theta: 1000000.0, tie_word_embeddings: false,
}
presets:
  qwen2.5-0.5b: {
    hidden_size: 896, intermediate_size: 4864, num_hidden_layers: 24, num_attention_heads: 14, num_key_value_heads: 2,
    head_dim: 64, vocab_size: 151936, tie_word_embeddings: true,
  }
  qwen2.5-1.5b: {
    hidden_size: 1536, intermediate_size: 8960, num_attention_heads: 12, num_key_value_heads: 2, vocab_size: 151936,
    tie_word_embeddings: true,
  }
  qwen2.5-7b: {}
  qwen2.5-14b: {
    hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 48, num_attention_heads: 40, num_key_value_heads: 8,
  }
tiny:
  qwen2: {use_sliding_window: true, sliding_window: 5, max_window_layers: 2}
