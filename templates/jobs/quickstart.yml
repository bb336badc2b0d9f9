# A small model that learns Python from the standard library's source, byte by byte.
# It needs no network, token or data, and takes about a minute on two CPU cores.
base_config: base.yml

base_emb_dim: 128
base_mlp_dim: 384
base_num_decoder_layers: 3
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 32
vocab_size: 384

dataset_path: python-stdlib
tokenizer_path: bytes
max_target_length: 128
per_device_batch_size: 8

steps: 600
learning_rate: 4e-3
eval_interval: 200
eval_steps: 8
checkpoint_period: 200

prompt: "def "
final_sample_tokens: 120
