# Every fast path beside its reference: `maxdeck bench --check`, on six cut-down models and six meshes.
#
#   maxdeck suite run kernels --hardware v6e-8    on this host's chips; add ways=1 if there is only one
#   maxdeck suite run kernels                     on simulated devices, with the TPU's kernels interpreted
time_limit: 15m

variables:
  ways: 2
  host: simulate_devices=${ways} attention=splash expert_kernel=megablox dtype=bfloat16
  rows: max_target_length=512 global_batch_size=2
  check: bench --check ${host} ${rows} base_emb_dim=256 base_mlp_dim=512 vocab_size=2048 base_num_query_heads=4
  two_layers: base_num_decoder_layers=2
  experts: num_experts=8 num_experts_per_tok=2

full_size:
  host: dtype=bfloat16
  rows: max_target_length=2048 per_device_batch_size=1

jobs:
  fsdp-remat-muon: >
    ${check} model_name=llama3.2-1b ${two_layers} base_num_kv_heads=2 scan_layers=true remat_policy=full opt_type=muon
  window-cap-tensor: >
    ${check} model_name=gemma2-2b ${two_layers} base_num_kv_heads=2 sliding_window_size=200 attn_logits_soft_cap=2
    ici_tensor_parallelism=${ways}
  sinks-experts: >
    ${check} model_name=gpt-oss-20b ${two_layers} base_num_kv_heads=2 ${experts} ici_expert_parallelism=${ways}
  latent-ring: >
    ${check} model_name=deepseek3-tiny ${two_layers} first_num_dense_layers=2 ici_context_parallelism=${ways}
    context_parallel_strategy=ring
  delta-streams: >
    ${check} model_name=qwen3-next-80b-a3b ${two_layers} architecture.full_attention_interval=2 ${experts}
    gdn_num_key_heads=2 gdn_num_value_heads=4 mhc_expansion_rate=4 enable_mhc_lite=true
  int8-pipeline: >
    ${check} model_name=qwen3-0.6b ${two_layers} base_num_kv_heads=2 quantization=int8 ici_pipeline_parallelism=${ways}
