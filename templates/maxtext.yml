# The keys of MaxText's base.yml (August 2026) that are not maxdeck's own.

# Accepted at any value, with a notice. Grouped by the reason.
no_effect:
  it selects between MaxText's own implementations, and maxdeck has one: [
    override_model_config, force_unroll, enable_orbax_v1, logits_dot_in_fp32, cast_logits_to_fp32, float32_qk_product,
    float32_logits, param_scan_axis, fused_qkv, fused_mlp, shard_mode, check_vma, max_inflight_computations,
    use_iota_embed, max_checkify, shardy, remove_size_one_mesh_axis_from_type, enable_padding_causal_mask, enable_nnx,
    pure_nnx_decoder, pure_nnx, megablox, sparse_matmul, muon_type, muon_use_all_to_all,
    use_qwix_quantization, use_chunked_prefill, use_tunix_gradient_accumulation,
  ]
  it sets up Pathways or vLLM, and maxdeck samples with its own decoder, on the trainer's devices: [
    use_pathways, chips_per_vm, trainer_devices_fraction, sampler_devices_fraction, num_trainer_slices,
    num_samplers_slices, async_scheduling, hbm_utilization_vllm, swap_space_vllm_gb, kv_cache_buffer,
    max_num_batched_tokens, max_num_seqs, enable_dp_attention, reshard_chunk_size, rollout_micro_batch_size,
  ]
  each of maxdeck's hosts runs the whole program, and reads its own shards: [
    enable_single_replica_ckpt_restoring, colocated_python_checkpointing, colocated_python_data_input,
    enable_single_controller, elastic_backup_kind,
  ]
  maxdeck derives its mesh from the devices and the ici_* and dcn_* keys: [
    override_logical_axis_rules, mesh_axes, data_sharding, input_data_sharding_logical_axes, context_sharding,
    ulysses_context_sharding, custom_mesh_and_rule_for_eval, logical_axis_rules_for_eval, num_slices,
    dense_fsdp_use_two_stage_all_gather, debug_sharding, custom_mesh, allow_split_physical_axes,
    optimize_mesh_for_tpu_v6e,
  ]
  it schedules a pipeline or a ring, and maxdeck has one schedule for each: [
    pipeline_delay_activation_forwarding, pipeline_fsdp_ag_once, pipeline_fsdp_ag_per_repeat, scan_pipeline_iterations,
    scan_pipeline_repeats, scan_layers_per_stage, set_remat_policy_on_pipeline_iterations,
    set_remat_policy_on_layers_per_stage, context_parallel_reorder_strategy, ring_scan_unroll,
  ]
  it tunes a kernel, and maxdeck sizes its kernels itself: [
    wi_tile_fwd_batch_seq, wi_tile_fwd_embed_dim, wi_tile_fwd_mlp_dim, wi_tile_dlhs_batch_seq, wi_tile_dlhs_embed_dim,
    wi_tile_dlhs_mlp_dim, wi_tile_drhs_batch_seq, wi_tile_drhs_embed_dim, wi_tile_drhs_mlp_dim, wo_tile_fwd_batch_seq,
    wo_tile_fwd_embed_dim, wo_tile_fwd_mlp_dim, wo_tile_dlhs_batch_seq, wo_tile_dlhs_embed_dim, wo_tile_dlhs_mlp_dim,
    wo_tile_drhs_batch_seq, wo_tile_drhs_embed_dim, wo_tile_drhs_mlp_dim, num_vocab_tiling, vocab_tiling_ag_once,
    stack_prefill_result_cache, prefill_cache_axis_order, ar_cache_axis_order, compute_axis_order, reshape_q,
    use_ragged_attention, ragged_block_size, sa_block_q, sa_block_kv, sa_block_kv_compute, sa_block_q_dkv,
    sa_block_kv_dkv, sa_block_kv_dkv_compute, sa_block_q_dq, sa_block_kv_dq, sa_use_fused_bwd_kernel,
    sa_bwd_dkv_megacore, sa_q_layout, sa_k_layout, sa_v_layout, use_splash_scheduler, sa_fuse_reciprocal,
    sa_use_base2_exp, local_sa_block_q, local_sa_block_kv, local_sa_block_kv_compute, local_sa_block_q_dkv,
    local_sa_block_kv_dkv, local_sa_block_kv_dkv_compute, local_sa_block_q_dq, local_sa_block_kv_dq,
    local_sa_use_fused_bwd_kernel, local_sa_q_layout, local_sa_k_layout, local_sa_v_layout,
    local_use_splash_scheduler, local_sa_fuse_reciprocal, local_sa_use_base2_exp, cost_estimate_flops_fwd,
    cost_estimate_flops_bwd, dq_reduction_steps, use_tokamax_splash, use_jax_splash, force_q_layout,
    use_mhc_pallas_kernel, mhc_pallas_kernel_fwd_block_size, mhc_pallas_kernel_bwd_block_size,
  ]
  maxdeck draws how many tokens of a block to mask, which is never none: [block_diffusion_min_noise]
  every step, and the goodput, go to the run's event log: [
    metrics_file, gcs_metrics, save_config_to_gcs,
    record_internal_nn_metrics, log_period, jax_debug_log_modules, managed_mldiagnostics,
    managed_mldiagnostics_on_demand_profiling, managed_mldiagnostics_run_group, managed_mldiagnostics_region,
    managed_mldiagnostics_storage_path, enable_goodput_recording, monitor_goodput, goodput_upload_interval_seconds,
    enable_pathways_goodput, monitor_step_time_deviation, step_deviation_interval_seconds, enable_gcp_goodput_metrics,
    enable_gcp_step_deviation_metrics, report_heartbeat_metric_for_gcp_monitoring,
    heartbeat_reporting_interval_in_seconds, report_performance_metric_for_gcp_monitoring, use_vertex_tensorboard,
    vertex_tensorboard_project, vertex_tensorboard_region, prometheus_port, log_config,
    enable_checkpoint_cloud_logger,
  ]
  traces are always of whole steps with XProf's defaults, and compiler dumps are not built: [
    upload_all_profiler_results, hide_profiler_step_metric,
    profile_cleanly, enable_tpu_profiling_options, tpu_num_chips_to_profile_per_task,
    tpu_num_sparse_core_tiles_to_trace, tpu_num_sparse_cores_to_trace, dump_hlo, dump_step, dump_hlo_local_dir,
    dump_hlo_delete_local_after, dump_hlo_gcs_dir, dump_hlo_local_module_name, dump_hlo_module_name,
    dump_hlo_xla_flags, dump_hlo_upload_all, dump_jaxpr, dump_jaxpr_local_dir, dump_jaxpr_delete_local_after,
    dump_jaxpr_gcs_dir, enable_jax_profiler, jax_profiler_port, xprof_tpu_power_trace_level,
    xprof_e2e_enable_fw_throttle_event, xprof_e2e_enable_fw_power_level_event, xprof_e2e_enable_fw_thermal_event,
    profile_power_events,
  ]
  maxdeck lays out its own checkpoints, and always saves on SIGTERM: [
    checkpoint_todelete_subdir, checkpoint_todelete_full_path, checkpoint_storage_target_data_file_size_bytes,
    checkpoint_storage_use_ocdbt, checkpoint_storage_use_zarr3, checkpoint_storage_concurrent_gb,
    enable_autocheckpoint,
  ]
  local_checkpoint_directory and local_checkpoint_period are enough to turn local checkpoints on: [
    enable_emergency_checkpoint, enable_multi_tier_checkpointing,
  ]
  maxdeck detects formats from the files, sizes its own buffers, and splits long documents: [
    tokenizer_type, tokenize_train_data, tokenize_eval_data, use_truncation, max_corpus_chars,
    generate_padding_batch_train, generate_padding_batch_eval, grain_file_type,
    grain_per_worker_buffer_size, grain_num_threads, grain_prefetch_buffer_size, grain_worker_count_eval,
    grain_per_worker_buffer_size_eval, grain_ram_budget_mb, grain_num_threads_eval, grain_prefetch_buffer_size_eval,
    grain_data_source_max_workers, grain_index_storage_option, grain_shuffle_buffer_size, grain_use_elastic_iterator,
  ]
  it concerns MaxText's inference server: [
    inference_microbenchmark_prefill_lengths, inference_microbenchmark_stages,
    inference_microbenchmark_loop_iters, inference_microbenchmark_log_file_path, inference_microbenchmark_num_samples,
    inference_metadata_file, inference_server, prefill_slice, generate_slice, inference_benchmark_test,
    enable_model_warmup, enable_llm_inference_pool, prefix_caching_hbm_byte,
    prefix_caching_dram_byte,
  ]

# Would change the result, so each is refused unless it has this value, MaxText's default.
not_built: {
  lora_input_adapters_path: null, hf_lora_adapter_path: null, enable_continuous_checkpointing: false,
  checkpoint_conversion_fn: null, source_checkpoint_layout: "orbax", reuse_example_batch: 0, grad_dtype: "float32",
  constant_bound_config: null, activations_in_float32: false, replicate_quant_scale: false,
  quant_cfg_path: null, kv_quant_axis: "heads_and_dkv", kv_quant_dtype: "int8",
  checkpoint_is_quantized: false, save_quantized_params_path: null, model_call_mode: null,
  use_manual_quantization: false, weight_quantization_calibration_method: "absmax",
  act_quantization_calibration_method: "absmax", bwd_quantization_calibration_method: "absmax",
  quantization_local_shard_count: -1, weight_sparsity_n: null, weight_sparsity_m: null,
  weight_sparsity_update_step: 10, weight_sparsity_start_step: 50, te_comm_gemm_overlap: "disabled",
  global_parameter_scale: 1, dense_init_scale: 1.0, attention_output_dim: -1, global_head_dim: 0,
  global_num_kv_heads: 0, mlp_activations: ["silu", "linear"], mlp_activations_limit: -1.0, mla_qk_head_chunk_size: 0,
  float32_weight_sum: true, float32_gate_logits: false, mtp_num_layers: 0, mtp_eval_target_module: 0, num_experts: 1,
  num_experts_per_tok: 1, num_moe_token_chunks: 1, moe_chunk_barrier: false, ragged_buffer_factor: -1.0,
  moe_expert_input_dim: -1, base_moe_mlp_dim: -1, use_random_routing: false, use_custom_sort_vjp: true,
  use_ring_of_experts: false, num_moe_emb_chunks: 0, moe_dispatch_no_expert_sharding: false, use_ragged_sort: false,
  use_gather_mosaic_kernel: false, ragged_gather_fallback: false, ragged_gather_reduce_fallback: false,
  ragged_gather_cost_estimate_flops: -1, ragged_gather_reduce_cost_estimate_flops: -1,
  ragged_gather_cost_estimate_bytes_accessed: -1, ragged_gather_reduce_cost_estimate_bytes_accessed: -1,
  merge_gating_gmm: false, use_tokamax_gmm: false, use_gmm_v2: false, norm_topk_prob: false,
  moe_fsdp_use_two_stage_all_gather: false, shard_exp_on_fsdp: false, use_2d_fsdp_sharding: false,
  first_num_dense_layers: 0, shared_experts: 0, routed_scaling_factor: 1.0, routed_score_func: null,
  routed_bias: false, mlp_bias: false, n_routing_groups: -1, first_num_hash_layers: 0, topk_routing_group: -1,
  use_batch_split_schedule: false, batch_split_factor: 1, inhomogeneous_layer_cycle_interval: 1,
  indexer_cutoff_threshold: "remat", mlpwi_0: "remat", mlpwi_1: "remat", moe_mlpwi_0: "remat", moe_mlpwi_1: "remat",
  moe_mlpwo: "remat", kv_proj: "remat", qkv_proj: "remat", query_wa_proj: "remat", kv_wa_proj: "remat", mla_q: "remat",
  mla_kv: "remat", attention_out: "remat", engram: "remat", parameter_memory_host_offload: false,
  attention_type: "global", share_kv_projections: false, attention_bias: false, attention_sink: false,
  sliding_window_size: 0, chunk_attn_window_size: 0, causal_block_size: 32, attn_logits_soft_cap: 0.0,
  final_logits_soft_cap: 0.0, use_post_attn_norm: false, use_post_ffw_norm: false, v_norm_with_scale: true,
  qk_norm_with_scale: true, mla_naive_kvcache: true, hidden_size_per_layer_input: 0, vocab_size_per_layer_input: 0,
  num_kv_shared_layers: 0, use_double_wide_mlp: false, moba: false, moba_chunk_size: 1024, moba_topk: 8,
  use_indexer: false, indexer_head_dim: 128, indexer_n_heads: 64, indexer_topk: 2048, indexer_use_approx_top_k: false,
  indexer_approx_top_k_recall: 0.95, indexer_mask_exact_topk: true, q_lora_rank: 0, kv_lora_rank: 512,
  qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, use_sliced_mla_proj: false, o_lora_rank: 0,
  o_groups: 0, compress_ratios: [], compressed_rope_max_timescale: 160000,
  multi_tier_checkpointing_backup_interval_minutes: null, multi_tier_checkpointing_backup_interval_steps: null,
  mtc_data_parallelism: 0, internal_compile: false, internal_compile_num_devices: -1, compile_xla_flags: null,
  dcn_fsdp_transpose_parallelism: 1, dcn_context_autoregressive_parallelism: 1, dcn_autoregressive_parallelism: 1,
  ici_fsdp_transpose_parallelism: 1, ici_context_autoregressive_parallelism: 1, ici_autoregressive_parallelism: 1,
  use_chat_template: false, expansion_factor_real_data: -1.0,
  eval_per_device_batch_size: 0.0, default_prompt: null,
  olmo_index_path: null,
  olmo_path_remap_from: null, olmo_path_remap_to: null, olmo_apply_ngram_filter: true, training_objective: "causal_lm",
  block_diffusion_mask_id: -1, block_diffusion_logit_alignment: "same_position",
  block_diffusion_canvas_policy: "all_masked", load_from_prefill_dir: false, prefill_cache_dir: null,
  autoregressive_decode_assert: null, dcn_bandwidth_limit: null, dcn_bandwidth_burst: "10mb",
  dcn_bandwidth_latency: "50ms", dcn_bandwidth_interface: "eth0",
  adamw_mask: [], use_untrainable_positional_embedding: false,
  rope_linear_scaling_factor: 1.0, rope_use_scale: true, rope_min_timescale: 1, local_rope_max_timescale: -1,
  global_rope_max_timescale: -1, global_rope_proportion: 0.25, local_rope_proportion: 1.0,
  max_position_embeddings: 163840, original_max_position_embeddings: 4096, rope_factor: 40, beta_fast: 32,
  beta_slow: 1, mscale: 1.0, rope_interleave: true, rope_truncate: true, rope_attention_scaling: false,
  rope_pairwise: false, compiled_trainstep_file: null, write_estimator_result: false,
  eval_start_step: 0, target_eval_loss: 0.0, multi_sampling: false,
  return_log_prob: false, experimental_sa_quant_q_fp8: false, experimental_sa_quant_k_fp8: false,
  use_max_logit_estimate: -1, use_qk_norm: false,
  nope_layer_interval: -1, interleave_moe_layer_step: 1, temperature_tuning: false,
  dtype_mm: "float32", remat_policy_for_vit: "minimal", image_size_for_vit: 896,
  use_audio_in_video: false, video_max_grid_t: null, video_max_grid_h: null, video_max_grid_w: null,
  posemb_type_for_vit: "learn", max_num_images_per_example: -1, vision_output_length: -1, hidden_size_for_vit: 1408,
  intermediate_size_for_vit: 5632, num_attention_heads_for_vit: 16, num_channels_for_vit: 3, tile_size_for_vit: 336,
  patch_size_for_vit: 14, conv_stride_for_vit: 14, num_hidden_layers_for_vit: 34, projector_input_dim_for_vit: 4096,
  projector_output_dim_for_vit: 4096, rope_theta_for_vit: 10000, vision_output_dim_for_vit: 4096,
  pixel_shuffle_ratio_for_vit: 0.5, projector_dropout_for_vit: 0.0, spatial_merge_size_for_vit: 2,
  out_hidden_size_for_vit: 512, temporal_patch_size_for_vit: 2, num_position_embeddings_for_vit: 1024,
  deepstack_visual_indexes_for_vit: [], d_model_for_audio: 256, encoder_attention_heads_for_audio: 4,
  encoder_ffn_dim_for_audio: 512, encoder_layers_for_audio: 2, attention_dropout_for_audio: 0.0,
  activation_dropout_for_audio: 0.0, activation_function_for_audio: "gelu", num_mel_bins_for_audio: 128,
  max_source_positions_for_audio: 1500, scale_embedding_for_audio: true, n_window_for_audio: 50,
  n_window_infer_for_audio: 800, conv_chunksize_for_audio: 500, downsample_hidden_size_for_audio: 256,
  output_dim_for_audio: 512, num_conv_layers_for_audio: 3, max_timescale_for_audio: 10000.0,
  max_sample_len_for_audio: 10000, use_mrope: false, mrope_section: [24, 20, 20], position_id_per_seconds: 25,
  subslice_shape: null, gdn_conv_kernel_dim: 4, gdn_key_head_dim: 128, gdn_value_head_dim: 128, gdn_num_key_heads: 16,
  gdn_num_value_heads: 32, gdn_chunk_size: 64, use_qk_norm_in_gdn: true, partial_rotary_factor: 1.0,
  vllm_hf_config_path: null, vllm_hf_overrides: {}, vllm_additional_config: {}, mhc_expansion_rate: 1,
  sinkhorn_iterations: 20, enable_mhc_lite: false, engram_layers: [], engram_max_ngram_size: 3, engram_num_heads: 8,
  engram_head_dim: 1280, engram_vocab_bases: [], engram_kernel_size: 4, engram_seed: 0,
  distill_layer_indices: null, lora_tile_size: null,
}

# MaxText's default for the keys that we share, where ours differs.
defaults: {
  grain_worker_count: 1, elastic_timeout_seconds: 300, elastic_min_slice_count: -1,
  model_name: "default", normalization_layer_epsilon: 1e-05, save_checkpoint_on_start: true,
  max_num_checkpoints_to_keep: null, dtype: "bfloat16", decoder_block: "llama2", weight_dtype: "float32",
  base_emb_dim: 2048, base_num_query_heads: 16, base_num_kv_heads: 16, base_mlp_dim: 7168,
  base_num_decoder_layers: 16, head_dim: 128, remat_policy: "full", scan_layers: true, attention: "autoselected",
  base_output_directory: null, jax_cache_dir: "~/jax_cache", hardware: "tpu", ici_fsdp_parallelism: -1,
  sft_train_on_completion_only: false,
  vocab_size: 32000, per_device_batch_size: 12.0, eval_data_columns: ["text"], num_epoch: 1, max_segments_per_seq: -1,
  dataset_type: "tfds", steps: 150001, max_target_length: 2048, trainable_position_size: -1,
  rope_type: "default", normalize_embedding_logits: true, rope_max_timescale: 10000, eval_interval: -1, wandb_project_name: "maxtext",
  dcn_data_parallelism: -1, num_layers_per_pipeline_stage: 1, enable_diloco: false, enable_prefix_caching: false,
}

# Keys that edit the shape of a family whose config.json has one of these spellings. For others they are not built.
shape_keys: {
  num_experts: [n_routed_experts, num_local_experts, num_experts], base_moe_mlp_dim: [moe_intermediate_size],
  num_experts_per_tok: [num_experts_per_tok, num_experts_per_token], norm_topk_prob: [norm_topk_prob, moe_renormalize],
  shared_experts: [n_shared_experts, num_shared_experts], routed_scaling_factor: [routed_scaling_factor],
  n_routing_groups: [n_group, num_expert_group], topk_routing_group: [topk_group],
  first_num_dense_layers: [first_k_dense_replace], first_num_hash_layers: [num_hash_layers],
  interleave_moe_layer_step: [interleave_moe_layer_step], mlp_activations_limit: [swiglu_limit],
  sliding_window_size: [sliding_window], chunk_attn_window_size: [attention_chunk_size],
  nope_layer_interval: [no_rope_layer_interval], use_qk_norm: [use_qk_norm],
  attn_logits_soft_cap: [attn_logit_softcapping], final_logits_soft_cap: [final_logit_softcapping],
  local_rope_max_timescale: [rope_local_base_freq, rope_parameters.sliding_attention.rope_theta],
  partial_rotary_factor: [partial_rotary_factor, rope_parameters.partial_rotary_factor],
  q_lora_rank: [q_lora_rank], kv_lora_rank: [kv_lora_rank], qk_nope_head_dim: [qk_nope_head_dim],
  qk_rope_head_dim: [qk_rope_head_dim], v_head_dim: [v_head_dim], o_groups: [o_groups], o_lora_rank: [o_lora_rank],
  compress_ratios: [compress_ratios], indexer_n_heads: [index_n_heads, indexer_n_heads],
  indexer_head_dim: [index_head_dim, indexer_head_dim], indexer_topk: [index_topk, indexer_budget],
  mhc_expansion_rate: [hc_mult, hc_count], sinkhorn_iterations: [hc_sinkhorn_iters],
  global_head_dim: [global_head_dim], global_num_kv_heads: [num_global_key_value_heads],
  num_kv_shared_layers: [num_kv_shared_layers], hidden_size_per_layer_input: [hidden_size_per_layer_input],
  vocab_size_per_layer_input: [vocab_size_per_layer_input], use_double_wide_mlp: [use_double_wide_mlp],
  gdn_conv_kernel_dim: [linear_conv_kernel_dim], gdn_key_head_dim: [linear_key_head_dim],
  gdn_value_head_dim: [linear_value_head_dim], gdn_num_key_heads: [linear_num_key_heads],
  gdn_num_value_heads: [linear_num_value_heads], enable_mhc_lite: [enable_mhc_lite], mtp_num_layers: [mtp_num_layers],
  training_objective: [training_objective], causal_block_size: [causal_block_size],
  block_diffusion_mask_id: [block_diffusion_mask_id],
}
# How config.json says what MaxText says with its default, where that differs.
switched_off: {
  n_routing_groups: 1, topk_routing_group: 1, sliding_window_size: null, chunk_attn_window_size: null,
  attn_logits_soft_cap: null, final_logits_soft_cap: null, q_lora_rank: null,
}
# Lists for each layer that transformers derives from a key, and that would win over a change to it.
derived_lists: {
  first_num_dense_layers: [mlp_layer_types], first_num_hash_layers: [mlp_layer_types], compress_ratios: [layer_types],
  interleave_moe_layer_step: [moe_layers], nope_layer_interval: [no_rope_layers, layer_types],
}
