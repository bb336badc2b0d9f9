# run
run_name: stored
base_output_directory: ./runs
steps: 4
eval_interval: 2
eval_steps: -1
init_weights_seed: 0
abort_on_nan_loss: true
abort_on_inf_loss: true
final_sample_tokens: 0
prompt: I love to

# model
model_name: ''
load_parameters_path: ''
model_file: ''
decoder_block: llama2
base_emb_dim: 8
base_mlp_dim: 16
base_num_decoder_layers: 2
base_num_query_heads: 2
base_num_kv_heads: 1
head_dim: 4
vocab_size: 258
logits_via_embedding: true
normalization_layer_epsilon: 1.0e-05
rope_max_timescale: 10000.0
trainable_position_size: auto
architecture:
  model_type: llama
  hidden_size: 8
  intermediate_size: 16
  num_hidden_layers: 2
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 4
  vocab_size: 258
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-05
  rope_theta: 10000.0
  tie_word_embeddings: true

# compute
dtype: float32
weight_dtype: float32
matmul_precision: default
attention: xla
scan_layers: true
remat_policy: none
dropout_rate: 0.0
enable_dropout: true

# hardware
hardware: cpu
simulate_devices: 0
ici_data_parallelism: 1
ici_fsdp_parallelism: 1
ici_tensor_parallelism: 1
jax_cache_dir: ''

# data
dataset_type: grain
dataset_path: data.jsonl
eval_dataset_path: ''
eval_holdout_fraction: 0.05
train_data_columns:
- text
eval_data_columns: []
tokenizer_path: bytes
add_bos: true
add_eos: true
max_target_length: 32
packing: true
max_segments_per_seq: 8
num_epoch: -1
enable_data_shuffling: true
data_shuffle_seed: 0
data_streams: 1

# batch
per_device_batch_size: 4.0
global_batch_size: 4
gradient_accumulation_steps: 1

# optimizer
opt_type: adamw
learning_rate: 0.01
lr_schedule_type: cosine
learning_rate_schedule_steps: 8
warmup_steps_fraction: 0.1
learning_rate_final_fraction: 0.1
wsd_decay_steps_fraction: 0.1
wsd_decay_style: linear
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-08
adam_eps_root: 0.0
adam_weight_decay: 0.1
weight_decay_roles:
- matrix
- embedding
- router
gradient_clipping_threshold: 1.0
z_loss_multiplier: 0.0

# checkpoint
enable_checkpointing: true
checkpoint_period: 10000
save_checkpoint_on_start: false
save_checkpoint_on_completion: true
async_checkpointing: true
max_num_checkpoints_to_keep: -1
load_full_state_path: ''

# reporting
enable_tensorboard: false
enable_wandb: false
wandb_project_name: maxdeck
wandb_run_name: ''
enable_mlperf_logging: false
profiler: ''
skip_first_n_steps_for_profiler: 1
profiler_steps: 5
profile_periodically_period: -1
