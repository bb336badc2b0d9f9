decoder_block: qwen3
transformers_class: Qwen3ForCausalLM
sizes_suffice: true
text_half_types: [qwen3_vl_text]  # On text alone, its three rotary sections are the plain ones.
implies: {use_qk_norm: true, dropout_type: mlp}
default:
  model_type: qwen3
  hidden_size: 2048
  intermediate_size: 7168
  num_hidden_layers: 16
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  rope_theta: 1000000.0
  tie_word_embeddings: false
presets:
  qwen3-0.6b:
    hidden_size: 1024
    intermediate_size: 3072
    num_hidden_layers: 28
    num_attention_heads: 16
    num_key_value_heads: 8
    tie_word_embeddings: true
  qwen3-1.7b:
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 28
    num_attention_heads: 16
    num_key_value_heads: 8
    tie_word_embeddings: true
  qwen3-4b:
    hidden_size: 2560
    intermediate_size: 9728
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    tie_word_embeddings: true
  qwen3-8b:
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
  qwen3-14b:
    hidden_size: 5120
    intermediate_size: 17408
    num_hidden_layers: 40
    num_attention_heads: 40
    num_key_value_heads: 8
  qwen3-32b:
    hidden_size: 5120
    intermediate_size: 25600
    num_hidden_layers: 64
    num_attention_heads: 64
    num_key_value_heads: 8
tiny:
  qwen3: {tie_word_embeddings: true}
  qwen3-windowed: {use_sliding_window: true, sliding_window: 5, max_window_layers: 1}
