# Shapes are Hugging Face configs. A preset lists what differs from `default`.
decoder_block: llama2
transformers_class: LlamaForCausalLM
sizes_suffice: true
implies: {}  # MaxText keys whose value this family has by construction, and its choices for automatic keys.
default:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 7168
  num_hidden_layers: 16
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 128
  vocab_size: 32000
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-5
  rope_theta: 10000.0
  tie_word_embeddings: false
presets:
  llama2-7b:
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
  llama2-13b:
    hidden_size: 5120
    intermediate_size: 13824
    num_hidden_layers: 40
    num_attention_heads: 40
    num_key_value_heads: 40
  llama2-70b:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
  llama3-8b:
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 8192
    rope_theta: 500000.0
  llama3-70b:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 8192
    rope_theta: 500000.0
  llama3-405b:
    hidden_size: 16384
    intermediate_size: 53248
    num_hidden_layers: 126
    num_attention_heads: 128
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 8192
    rope_theta: 500000.0
  llama3.1-8b:
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: &scaled_by_8
      {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
  llama3.1-70b:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: *scaled_by_8
  llama3.1-405b:
    hidden_size: 16384
    intermediate_size: 53248
    num_hidden_layers: 126
    num_attention_heads: 128
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: *scaled_by_8
  llama3.2-1b:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 64
    tie_word_embeddings: true
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: &scaled_by_32
      {rope_type: llama3, factor: 32.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
  llama3.2-3b:
    hidden_size: 3072
    intermediate_size: 8192
    num_hidden_layers: 28
    num_attention_heads: 24
    num_key_value_heads: 8
    tie_word_embeddings: true
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: *scaled_by_32
  llama3.3-70b:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 131072
    rope_theta: 500000.0
    rope_scaling: *scaled_by_8
  smollm2-135m:
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    vocab_size: 49152
    max_position_embeddings: 8192
    rope_theta: 100000.0
    tie_word_embeddings: true
tiny:  # For the conformance suite: what differs from the sizes in templates/tiny.yml.
  llama2: {num_key_value_heads: 4, rms_norm_eps: 0.01}
  llama3:
    tie_word_embeddings: true
    rope_parameters: {
      rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, rope_theta: 500.0,
      original_max_position_embeddings: 32,
    }
  llama-biased: {
    attention_bias: true, mlp_bias: true, hidden_act: gelu,
    rope_parameters: {rope_type: linear, factor: 2.0, rope_theta: 100.0},
  }
