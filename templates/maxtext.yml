# The keys of MaxText 0.2.7's base.yml and post-training configs that are not maxdeck's own, and a few older ones.

# Accepted at any value, with a notice if it is not MaxText's default. Grouped by the reason.
no_effect:
  it selects between MaxText's own implementations, and maxdeck has one: [
    force_unroll, enable_orbax_v1, shard_mode, check_vma, max_inflight_computations, use_iota_embed, max_checkify,
    shardy, remove_size_one_mesh_axis_from_type, enable_padding_causal_mask, enable_nnx, pure_nnx_decoder, pure_nnx,
    megablox, muon_type, muon_use_all_to_all, use_qwix_quantization, use_chunked_prefill, use_custom_sort_vjp,
    use_ragged_sort, use_gather_mosaic_kernel, ragged_gather_fallback, ragged_gather_reduce_fallback, merge_gating_gmm,
    use_tokamax_gmm, use_gmm_v2, mla_naive_kvcache, use_sliced_mla_proj, use_m3_model, csa_teacher_two_pass,
    mtp_reuse_input_embedding, router_topk_matmul_vjp, use_fused_qkv_kernel, use_fused_out_kernel, use_mla_absorbed_mqa,
    use_csa_streamindex_kernel, use_csa_vmap_selection_mask, rope_dot_pairwise, prng_impl, use_tokamax_gdn, te_mhc,
  ]
  it sets up Pathways or vLLM, and maxdeck samples with its own decoder: [
    use_pathways, chips_per_vm, num_trainer_slices,
    num_samplers_slices, async_scheduling, hbm_utilization_vllm, swap_space_vllm_gb, kv_cache_buffer,
    max_num_batched_tokens, max_num_seqs, enable_dp_attention, reshard_chunk_size, rollout_micro_batch_size,
    vllm_hf_config_path, vllm_hf_overrides, vllm_additional_config, use_weight_converter, use_weight_planner,
    weight_sync_manifest_check, rollout_backend, kv_tp_size, moe_mlp_tp_size, weight_sync_debug, use_raiden_ffi,
    vllm_load_format, rollout_expert_parallelism, free_kv_cache_during_weight_sync, vllm_block_size,
    gc_collect_after_weight_sync, debug_converter, gcs_debug_path,
  ]
  each of maxdeck's hosts runs the whole program, and reads its own shards: [
    enable_single_replica_ckpt_restoring, colocated_python_checkpointing, colocated_python_data_input,
    enable_single_controller, elastic_backup_kind, elastic_snapshot_interval, elastic_max_per_device_batch_size,
    elastic_hbm_budget_fraction,
  ]
  maxdeck derives its mesh from the devices and the ici_* and dcn_* keys: [
    override_logical_axis_rules, mesh_axes, data_sharding, input_data_sharding_logical_axes, context_sharding,
    ulysses_context_sharding, custom_mesh_and_rule_for_eval, logical_axis_rules_for_eval, num_slices,
    dense_fsdp_use_two_stage_all_gather, debug_sharding, custom_mesh, allow_split_physical_axes,
    optimize_mesh_for_tpu_v6e, moe_dispatch_no_expert_sharding, moe_fsdp_use_two_stage_all_gather, use_2d_fsdp_sharding,
    lm_head_fsdp_as_vocab_tp, moe_wo_fsdp_on_mlp, dense_grad_reduce, gdn_cp_mode,
  ]
  it schedules a pipeline or a ring, and maxdeck has one schedule for each: [
    pipeline_delay_activation_forwarding, pipeline_fsdp_ag_once, pipeline_fsdp_ag_per_repeat, scan_pipeline_iterations,
    scan_pipeline_repeats, scan_layers_per_stage, set_remat_policy_on_pipeline_iterations,
    set_remat_policy_on_layers_per_stage, context_parallel_reorder_strategy, ring_scan_unroll, pipeline_bsw_no_carry,
    pipeline_bsw_phase_split, pipeline_unreduced_weight_grads, context_parallel_attention_load_balance,
    context_parallel_attention_load_balance_hoist_ids, context_parallel_attention_load_balance_order,
    local_context_parallel_strategy,
  ]
  it tunes a kernel, and maxdeck sizes its kernels itself: [
    num_vocab_tiling, vocab_tiling_ag_once, stack_prefill_result_cache, prefill_cache_axis_order, ar_cache_axis_order,
    compute_axis_order, reshape_q, use_ragged_attention, ragged_block_size, sa_bwd_dkv_megacore, sa_q_layout,
    sa_k_layout, sa_v_layout, use_splash_scheduler, sa_fuse_reciprocal, sa_use_base2_exp, local_sa_block_q,
    local_sa_block_kv, local_sa_block_kv_compute, local_sa_block_q_dkv, local_sa_block_kv_dkv,
    local_sa_block_kv_dkv_compute, local_sa_block_q_dq, local_sa_block_kv_dq, local_sa_use_fused_bwd_kernel,
    local_sa_q_layout, local_sa_k_layout, local_sa_v_layout, local_use_splash_scheduler, local_sa_fuse_reciprocal,
    local_sa_use_base2_exp, cost_estimate_flops_fwd, cost_estimate_flops_bwd, dq_reduction_steps, use_tokamax_splash,
    use_jax_splash, force_q_layout, use_mhc_pallas_kernel, mhc_pallas_kernel_fwd_block_size,
    mhc_pallas_kernel_bwd_block_size, mla_qk_head_chunk_size, ragged_gather_cost_estimate_flops,
    ragged_gather_reduce_cost_estimate_flops, ragged_gather_cost_estimate_bytes_accessed,
    ragged_gather_reduce_cost_estimate_bytes_accessed, gdn_chunk_size, csa_qk_head_chunk_size,
    moe_accumulate_chunk_wgrad, moe_accumulate_wi_dlhs, moe_gmm_v2_dlhs_transpose_rhs, moe_gmm_v2_tail_chunks,
    moe_3d_dlhs_partial_sum, moe_routing_index_math, moe_tc_ragged_sort, moe_tc_ragged_gather_block_size,
    moe_tc_ragged_reduce_block_size, moe_tc_ragged_mask_padding, moe_tc_ragged_weights_on_activation,
    moe_fold_expert_scale_into_wo, moe_tc_ragged_flatten_block_size, moe_tc_ragged_3d_gmm, moe_tc_ragged_3d_dispatch,
    moe_tc_window_routing, moe_use_direct_token_gather, moe_fused_gmm3d_gate_tile_m, moe_fused_gmm3d_gate_tile_k,
    moe_fused_gmm3d_dgrad_tile_rows, moe_fused_gmm3d_dgrad_bucket_rows, moe_fused_gmm3d_dgrad_tile_n,
    moe_fused_gmm3d_dx_tile_m, moe_fused_gmm3d_dx_tile_k, moe_fused_gmm3d_dx_tile_n, moe_fused_gmm3d_dw_tile_k,
    moe_fused_gmm3d_dgrad_tile_k, moe_packed_routing_sort, moe_tc_routing_offload_free, moe_unsliced_prefused_wi,
    moe_tc_combine, moe_tc_combine_block_tokens, moe_tc_combine_expert_chunks, moe_tc_combine_col_chunks,
    moe_tc_permute, moe_tc_permute_block_tokens, moe_tc_permute_expert_chunks, moe_tc_permute_col_chunks,
    ragged_unsort_spread_masked_indices, moe_sc_gather_reduce, eval_wi_tile_fwd_batch_seq, eval_wi_tile_fwd_embed_dim,
    eval_wi_tile_fwd_mlp_dim, eval_wo_tile_fwd_batch_seq, eval_wo_tile_fwd_embed_dim, eval_wo_tile_fwd_mlp_dim,
    use_gmm_v2_heuristic_tiling, eval_sa_block_q, eval_sa_block_kv, eval_sa_block_kv_compute, eval_sa_q_layout,
    eval_sa_k_layout, eval_sa_v_layout, sa_gqa_head_stacking, sa_qk_diag_skip, sa_sv_diag_skip, sa_qk_diag_grid,
    sa_diag_band_skip, sa_num_stacked_q_heads, eval_local_sa_block_q, eval_local_sa_block_kv,
    eval_local_sa_block_kv_compute, eval_local_sa_q_layout, eval_local_sa_k_layout, eval_local_sa_v_layout,
    sa_dkv_reuse_scaled_q, sa_q_prescaled_log2e, sa_dq_transposed, sa_compact_residuals, sa_bwd_vmem_dkv_gqa,
    sa_context_split_device_heads, mhc_pallas_kernel_bwd_feature_block_size,
  ]
  every step, and the goodput, go to the run's event log: [
    metrics_file, gcs_metrics, save_config_to_gcs, record_internal_nn_metrics, log_period, jax_debug_log_modules,
    managed_mldiagnostics, managed_mldiagnostics_on_demand_profiling, managed_mldiagnostics_run_group,
    managed_mldiagnostics_region, managed_mldiagnostics_storage_path, enable_goodput_recording, monitor_goodput,
    goodput_upload_interval_seconds, enable_pathways_goodput, monitor_step_time_deviation,
    step_deviation_interval_seconds, enable_gcp_goodput_metrics, enable_gcp_step_deviation_metrics,
    report_heartbeat_metric_for_gcp_monitoring, heartbeat_reporting_interval_in_seconds,
    report_performance_metric_for_gcp_monitoring, use_vertex_tensorboard, vertex_tensorboard_project,
    vertex_tensorboard_region, prometheus_port, log_config, enable_checkpoint_cloud_logger, moe_log_max_load_ratio,
    log_required_ragged_buffer_factor, log_step_diagnostics, managed_mldiagnostics_metric_only_run, goodput_job_name,
    rolling_windows_seconds, enable_rolling_window_goodput, debug, enable_tunix_perf_metrics,
  ]
  dump_hlo writes straight into the run folder or dump_hlo_local_dir, as the programs in dump_hlo_module_name compile: [
    dump_step, dump_hlo_delete_local_after, dump_hlo_gcs_dir, dump_hlo_local_module_name,
  ]
  traces are always of whole steps on the first host with XProf's defaults, and jaxprs are not dumped: [
    upload_all_profiler_results, hide_profiler_step_metric, profile_cleanly, enable_tpu_profiling_options,
    tpu_num_chips_to_profile_per_task, tpu_num_sparse_core_tiles_to_trace, tpu_num_sparse_cores_to_trace, dump_jaxpr,
    dump_jaxpr_local_dir, dump_jaxpr_delete_local_after, dump_jaxpr_gcs_dir, enable_jax_profiler, jax_profiler_port,
    xprof_tpu_power_trace_level, xprof_e2e_enable_fw_throttle_event, xprof_e2e_enable_fw_power_level_event,
    xprof_e2e_enable_fw_thermal_event, profile_power_events, enable_continuous_profiling,
    enable_pipeline_stage_profiling, profiler_max_num_hosts, profiler_start_invocation, profiler_num_invocations,
    profiler_timeout_secs,
  ]
  maxdeck lays out its own checkpoints, and always saves on SIGTERM: [
    checkpoint_storage_target_data_file_size_bytes, checkpoint_storage_use_ocdbt, checkpoint_storage_use_zarr3,
    enable_autocheckpoint, async_checkpointing_timeout_secs,
    standalone_checkpointer_per_step_interval, standalone_checkpointer_drop_page_cache_before_restore,
    standalone_checkpointer_enable_restore_in_loop, standalone_checkpointer_start_from_checkpoint,
    safetensors_dynamic_streaming,
  ]
  checkpoint_memory_gb bounds the host memory that a save takes: [
    checkpoint_storage_concurrent_gb, checkpoint_storage_device_host_concurrent_gb,
  ]
  local_checkpoint_directory and local_checkpoint_period are enough to turn local checkpoints on: [
    enable_emergency_checkpoint, enable_multi_tier_checkpointing,
  ]
  maxdeck detects formats from the files, sizes its own buffers, and evaluates every row: [
    tokenizer_type, tokenize_train_data, tokenize_eval_data, max_corpus_chars, grain_file_type,
    grain_per_worker_buffer_size, grain_num_threads, grain_prefetch_buffer_size, grain_worker_count_eval,
    grain_per_worker_buffer_size_eval, grain_ram_budget_mb, grain_num_threads_eval, grain_prefetch_buffer_size_eval,
    grain_data_source_max_workers, grain_index_storage_option, grain_shuffle_buffer_size, grain_use_elastic_iterator,
    source_checkpoint_layout, blend_cache_dir, train_shard_in_read, train_interleave_cycle_length,
  ]
  it concerns MaxText's inference server: [
    inference_microbenchmark_prefill_lengths, inference_microbenchmark_stages, inference_microbenchmark_loop_iters,
    inference_microbenchmark_log_file_path, inference_microbenchmark_num_samples, inference_metadata_file,
    inference_server, prefill_slice, generate_slice, inference_benchmark_test, enable_model_warmup,
    enable_llm_inference_pool, prefix_caching_hbm_byte, prefix_caching_dram_byte,
  ]
  key=value and student_overrides always win over a preset's shape: [override_model_config]
  off_policy_steps alone makes rollouts asynchronous: [use_agentic_rollout]
  whitespace never changes the math reward, and a near miss earns nothing, as in MaxText: [
    reward_white_space_format_match, reward_ratio_guess_to_answer_high, reward_ratio_guess_to_answer_low,
  ]
  RL packs its own microbatches, and scores them in the job's process: [
    train_micro_batch_size, max_seq_token_per_tpu, reward_num_workers, reward_worker_timeout_seconds,
    math_verify_timeout, math_verify_num_procs,
  ]
  RL's evaluation logs pass@1, and with num_eval_passes above 1 also pass@k and the majority's vote: [
    eval_corr_lst, eval_make_lst, eval_mode,
  ]
  it tunes when values are gathered or reduced, and maxdeck's step has one schedule: [
    num_moe_token_chunks, moe_chunk_barrier, use_ring_of_experts, num_moe_emb_chunks, use_batch_split_schedule,
    batch_split_factor, tie_lm_head_cotangents, lm_head_weight_grad_in_kernel_order, expert_replicas_per_device,
    expert_replica_max_send, moe_topk_before_ep_all_gather, moe_ring_pipeline_mode, moe_wi_ag_latency_ns,
    fused_out_early_dw_rs, defer_norm_grad_allreduce, moe_pin_sparse_core_all_gathers,
    moe_pin_sparse_core_ep_all_gathers, moe_pin_sparse_core_fsdp_all_gathers,
    moe_pin_sparse_core_fsdp_all_gathers_fwd_only, moe_fsdp_all_gather_sparse_core_id, moe_ep_all_gather_sparse_core_id,
    defer_small_all_reduces, scan_remat_prevent_cse, decoder_layer_input_unalias, prefetch_fsdp_weights,
    prefetch_fsdp_defer_grad_reduce_scatter, prefetch_fsdp_two_stage_dcn, gather_scanned_kernels_once,
    query_proj_kernel_gather_once, dense_weight_grad_in_kernel_order, save_fsdp_gathered_weights,
    ulysses_pin_row_major_layout,
  ]
  MLPerf's lines go to logs/mlperf.log, and nothing is warmed up for their clock: [
    warmup_programs_in_init, warmup_skip_train_dropless, mllog_file, block_state_before_run_start,
    warm_input_reshard_before_run_start, warm_eval_input_reshard_before_run_start, eval_cache_prefill_in_background,
  ]
# MaxText's defaults for them, where those are not false, zero or empty.
no_effect_defaults: {
  shard_mode: "auto", max_inflight_computations: 2, shardy: true, remove_size_one_mesh_axis_from_type: true,
  enable_padding_causal_mask: true, megablox: true, muon_type: "optax_muon", use_custom_sort_vjp: true,
  mla_naive_kvcache: true, prng_impl: "unsafe_rbg", use_pathways: true, chips_per_vm: 4,
  num_trainer_slices: -1, num_samplers_slices: -1, async_scheduling: true,
  hbm_utilization_vllm: 0.72, swap_space_vllm_gb: 2, kv_cache_buffer: 256, rollout_micro_batch_size: -1,
  use_weight_converter: true, rollout_backend: "maxtext", kv_tp_size: 1, moe_mlp_tp_size: 1, vllm_load_format: "dummy",
  rollout_expert_parallelism: 1, free_kv_cache_during_weight_sync: true, gc_collect_after_weight_sync: true,
  elastic_backup_kind: "snapshot", elastic_snapshot_interval: 10, elastic_max_per_device_batch_size: -1,
  elastic_hbm_budget_fraction: 0.9,
  input_data_sharding_logical_axes: ["activation_embed_and_logits_batch", "activation_norm_length"],
  context_sharding: "context", ulysses_context_sharding: "context_usp_ulysses", num_slices: -1,
  dense_grad_reduce: "reduce_scatter", gdn_cp_mode: "auto", scan_pipeline_iterations: true,
  set_remat_policy_on_pipeline_iterations: true, context_parallel_reorder_strategy: "auto", ring_scan_unroll: 1,
  pipeline_bsw_no_carry: true, context_parallel_attention_load_balance_order: "dual_chunk_swap", num_vocab_tiling: 1,
  prefill_cache_axis_order: "1,2,0,3", ar_cache_axis_order: "1,2,0,3", compute_axis_order: "0,1,2,3",
  ragged_block_size: 256, sa_q_layout: "HEAD_DIM_MINOR", sa_k_layout: "HEAD_DIM_MINOR", sa_v_layout: "HEAD_DIM_MINOR",
  sa_fuse_reciprocal: true, sa_use_base2_exp: true, cost_estimate_flops_fwd: -1, cost_estimate_flops_bwd: -1,
  mhc_pallas_kernel_fwd_block_size: 256, mhc_pallas_kernel_bwd_block_size: 128, ragged_gather_cost_estimate_flops: -1,
  ragged_gather_reduce_cost_estimate_flops: -1, ragged_gather_cost_estimate_bytes_accessed: -1,
  ragged_gather_reduce_cost_estimate_bytes_accessed: -1, gdn_chunk_size: 64, moe_routing_index_math: "sort",
  moe_tc_ragged_gather_block_size: 1024, moe_tc_ragged_reduce_block_size: 896, moe_tc_ragged_mask_padding: true,
  moe_fused_gmm3d_gate_tile_m: 768, moe_fused_gmm3d_gate_tile_k: 1024, moe_fused_gmm3d_dgrad_tile_rows: 256,
  moe_fused_gmm3d_dgrad_bucket_rows: 128, moe_fused_gmm3d_dgrad_tile_n: 512, moe_fused_gmm3d_dx_tile_m: 512,
  moe_fused_gmm3d_dx_tile_k: 3072, moe_fused_gmm3d_dx_tile_n: 2048, moe_fused_gmm3d_dw_tile_k: 1024,
  moe_fused_gmm3d_dgrad_tile_k: 1024, moe_tc_combine_block_tokens: 256, moe_tc_combine_expert_chunks: 1,
  moe_tc_combine_col_chunks: 1, moe_tc_permute_block_tokens: 512, moe_tc_permute_expert_chunks: 1,
  moe_tc_permute_col_chunks: 1, eval_wi_tile_fwd_batch_seq: 512, eval_wi_tile_fwd_embed_dim: 1024,
  eval_wi_tile_fwd_mlp_dim: 1024, eval_wo_tile_fwd_batch_seq: 512, eval_wo_tile_fwd_embed_dim: 1024,
  eval_wo_tile_fwd_mlp_dim: 1024, eval_sa_block_q: 512, eval_sa_block_kv: 512, eval_sa_block_kv_compute: 512,
  eval_sa_q_layout: "HEAD_DIM_MINOR", eval_sa_k_layout: "HEAD_DIM_MINOR", eval_sa_v_layout: "HEAD_DIM_MINOR",
  sa_qk_diag_grid: 2, sa_num_stacked_q_heads: 1, mhc_pallas_kernel_bwd_feature_block_size: 1024, log_period: 100,
  managed_mldiagnostics_on_demand_profiling: true, enable_goodput_recording: true, monitor_goodput: true,
  goodput_upload_interval_seconds: 30, monitor_step_time_deviation: true, step_deviation_interval_seconds: 30,
  enable_gcp_goodput_metrics: true, enable_gcp_step_deviation_metrics: true, heartbeat_reporting_interval_in_seconds: 5,
  log_config: true, rolling_windows_seconds: [3600, 86400, 259200, 432000], enable_rolling_window_goodput: true,
  profile_cleanly: true, tpu_num_chips_to_profile_per_task: 1, tpu_num_sparse_core_tiles_to_trace: 1,
  tpu_num_sparse_cores_to_trace: 2, dump_step: -1,
  dump_hlo_delete_local_after: true, dump_hlo_local_module_name: "jit_train_step",
  dump_jaxpr_local_dir: "/tmp/jaxpr_dump/", dump_jaxpr_delete_local_after: true,
  jax_profiler_port: 9999, enable_pipeline_stage_profiling: true,
  checkpoint_storage_target_data_file_size_bytes: 2147483648, checkpoint_storage_use_ocdbt: true,
  checkpoint_storage_use_zarr3: true, checkpoint_storage_concurrent_gb: 96,
  standalone_checkpointer_enable_restore_in_loop: true, checkpoint_storage_device_host_concurrent_gb: 8,
  tokenizer_type: "sentencepiece", tokenize_train_data: true, tokenize_eval_data: true, max_corpus_chars: 10000000,
  grain_file_type: "arrayrecord", grain_per_worker_buffer_size: 1, grain_num_threads: 16,
  grain_prefetch_buffer_size: 500, grain_worker_count_eval: 1, grain_per_worker_buffer_size_eval: 1,
  grain_ram_budget_mb: 1024, grain_num_threads_eval: 16, grain_prefetch_buffer_size_eval: 500,
  grain_data_source_max_workers: 16, grain_shuffle_buffer_size: 100, source_checkpoint_layout: "orbax",
  train_interleave_cycle_length: -1, inference_microbenchmark_prefill_lengths: "64,128,256,512,1024",
  inference_microbenchmark_stages: "prefill,generate", inference_microbenchmark_loop_iters: 10,
  inference_microbenchmark_num_samples: [1, 2, 3, 4, 5], inference_server: "MaxtextInterleavedServer",
  prefill_slice: "v5e-16", generate_slice: "v5e-16", prefix_caching_hbm_byte: 10000000000,
  prefix_caching_dram_byte: 100000000000, train_micro_batch_size: -1, reward_worker_timeout_seconds: 180.0,
  math_verify_timeout: 120, eval_mode: "pass", num_moe_token_chunks: 1, batch_split_factor: 1,
  expert_replica_max_send: 4, moe_ring_pipeline_mode: "none", moe_ep_all_gather_sparse_core_id: 1,
  prefetch_fsdp_two_stage_dcn: true, ulysses_pin_row_major_layout: "auto", use_agentic_rollout: false,
  reward_white_space_format_match: 1.0, reward_ratio_guess_to_answer_high: 0.0, reward_ratio_guess_to_answer_low: 0.0,
  profiler_max_num_hosts: 1, profiler_start_invocation: 2, profiler_num_invocations: 1, profiler_timeout_secs: 60.0,
  mesh_axes: ["diloco", "data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "context_autoregressive", "tensor", "tensor_sequence", "expert", "autoregressive"],
  data_sharding: [["data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "context_autoregressive", "tensor", "tensor_sequence", "expert", "autoregressive"]],
}
# The values that its post-training configs give them instead.
no_effect_job_defaults: {
  log_period: [20, 10], enable_goodput_recording: [false], monitor_goodput: [false],
  checkpoint_storage_use_ocdbt: [false], checkpoint_storage_use_zarr3: [false], tokenizer_type: ["huggingface"],
}

# Each is refused unless it has this value, MaxText's default.
not_built: {
  lora_input_adapters_path: null, hf_lora_adapter_path: null, enable_continuous_checkpointing: false,
  checkpoint_conversion_fn: null, reuse_example_batch: 0, grad_dtype: "float32", constant_bound_config: null,
  activations_in_float32: false, replicate_quant_scale: false, quant_cfg_path: null, kv_quant_axis: "heads_and_dkv",
  kv_quant_dtype: "int8", checkpoint_is_quantized: false, save_quantized_params_path: null, model_call_mode: null,
  use_manual_quantization: false, weight_quantization_calibration_method: "absmax",
  act_quantization_calibration_method: "absmax", bwd_quantization_calibration_method: "absmax",
  quantization_local_shard_count: -1, weight_sparsity_n: null, weight_sparsity_m: null, weight_sparsity_update_step: 10,
  weight_sparsity_start_step: 50, te_comm_gemm_overlap: "disabled", global_parameter_scale: 1, dense_init_scale: 1.0,
  attention_output_dim: -1, global_head_dim: 0, global_num_kv_heads: 0, mlp_activations: ["silu", "linear"],
  mlp_activations_limit: -1.0, mtp_num_layers: 0, mtp_eval_target_module: 0, num_experts: 1, num_experts_per_tok: 1,
  moe_expert_input_dim: -1, base_moe_mlp_dim: -1, use_random_routing: false,
  norm_topk_prob: false, shard_exp_on_fsdp: false, first_num_dense_layers: 0, shared_experts: 0,
  routed_scaling_factor: 1.0, routed_score_func: null, routed_bias: false, mlp_bias: false, n_routing_groups: -1,
  first_num_hash_layers: 0, topk_routing_group: -1, inhomogeneous_layer_cycle_interval: 1,
  indexer_cutoff_threshold: "remat", mlpwi_0: "remat", mlpwi_1: "remat", moe_mlpwi_0: "remat", moe_mlpwi_1: "remat",
  moe_mlpwo: "remat", kv_proj: "remat", qkv_proj: "remat", query_wa_proj: "remat", kv_wa_proj: "remat", mla_q: "remat",
  mla_kv: "remat", attention_out: "remat", engram: "remat", parameter_memory_host_offload: false,
  attention_type: "global", share_kv_projections: false, attention_bias: false, attention_sink: false,
  sliding_window_size: 0, chunk_attn_window_size: 0, causal_block_size: 32, attn_logits_soft_cap: 0.0,
  final_logits_soft_cap: 0.0, use_post_attn_norm: false, use_post_ffw_norm: false, v_norm_with_scale: true,
  qk_norm_with_scale: true, hidden_size_per_layer_input: 0, vocab_size_per_layer_input: 0, num_kv_shared_layers: 0,
  use_double_wide_mlp: false, moba: false, moba_chunk_size: 1024, moba_topk: 8, use_indexer: false,
  indexer_head_dim: 128, indexer_n_heads: 64, indexer_topk: 2048, indexer_use_approx_top_k: false,
  indexer_approx_top_k_recall: 0.95, indexer_mask_exact_topk: true, q_lora_rank: 0, kv_lora_rank: 512,
  qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, o_lora_rank: 0, o_groups: 0, compress_ratios: [],
  compressed_rope_max_timescale: 160000, multi_tier_checkpointing_backup_interval_minutes: null,
  multi_tier_checkpointing_backup_interval_steps: null, mtc_data_parallelism: 0, internal_compile: false,
  internal_compile_num_devices: -1, compile_xla_flags: null, dcn_fsdp_transpose_parallelism: 1,
  dcn_context_autoregressive_parallelism: 1, dcn_autoregressive_parallelism: 1, ici_fsdp_transpose_parallelism: 1,
  ici_context_autoregressive_parallelism: 1, ici_autoregressive_parallelism: 1, use_chat_template: false,
  expansion_factor_real_data: -1.0, default_prompt: null, olmo_index_path: null,
  olmo_path_remap_from: null, olmo_path_remap_to: null, olmo_apply_ngram_filter: true, training_objective: "causal_lm",
  block_diffusion_mask_id: -1, block_diffusion_logit_alignment: "same_position",
  block_diffusion_canvas_policy: "all_masked", load_from_prefill_dir: false, prefill_cache_dir: null,
  autoregressive_decode_assert: null, dcn_bandwidth_limit: null, dcn_bandwidth_burst: "10mb",
  dcn_bandwidth_latency: "50ms", dcn_bandwidth_interface: "eth0", adamw_mask: [],
  use_untrainable_positional_embedding: false, rope_linear_scaling_factor: 1.0, rope_use_scale: true,
  rope_min_timescale: 1, local_rope_max_timescale: -1, global_rope_max_timescale: -1, global_rope_proportion: 0.25,
  local_rope_proportion: 1.0, max_position_embeddings: 163840, original_max_position_embeddings: 4096, rope_factor: 40,
  beta_fast: 32, beta_slow: 1, mscale: 1.0, rope_interleave: true, rope_truncate: true, rope_attention_scaling: false,
  rope_pairwise: false, compiled_trainstep_file: null, write_estimator_result: false,
  multi_sampling: false, return_log_prob: false, experimental_sa_quant_q_fp8: false,
  experimental_sa_quant_k_fp8: false, use_max_logit_estimate: -1, use_qk_norm: false, nope_layer_interval: -1,
  interleave_moe_layer_step: 1, temperature_tuning: false, dtype_mm: "float32", remat_policy_for_vit: "minimal",
  image_size_for_vit: 896, use_audio_in_video: false, video_max_grid_t: null, video_max_grid_h: null,
  video_max_grid_w: null, posemb_type_for_vit: "learn", max_num_images_per_example: -1, vision_output_length: -1,
  hidden_size_for_vit: 1408, intermediate_size_for_vit: 5632, num_attention_heads_for_vit: 16, num_channels_for_vit: 3,
  tile_size_for_vit: 336, patch_size_for_vit: 14, conv_stride_for_vit: 14, num_hidden_layers_for_vit: 34,
  projector_input_dim_for_vit: 4096, projector_output_dim_for_vit: 4096, rope_theta_for_vit: 10000,
  vision_output_dim_for_vit: 4096, pixel_shuffle_ratio_for_vit: 0.5, projector_dropout_for_vit: 0.0,
  spatial_merge_size_for_vit: 2, out_hidden_size_for_vit: 512, temporal_patch_size_for_vit: 2,
  num_position_embeddings_for_vit: 1024, deepstack_visual_indexes_for_vit: [], d_model_for_audio: 256,
  encoder_attention_heads_for_audio: 4, encoder_ffn_dim_for_audio: 512, encoder_layers_for_audio: 2,
  attention_dropout_for_audio: 0.0, activation_dropout_for_audio: 0.0, activation_function_for_audio: "gelu",
  num_mel_bins_for_audio: 128, max_source_positions_for_audio: 1500, scale_embedding_for_audio: true,
  n_window_for_audio: 50, n_window_infer_for_audio: 800, conv_chunksize_for_audio: 500,
  downsample_hidden_size_for_audio: 256, output_dim_for_audio: 512, num_conv_layers_for_audio: 3,
  max_timescale_for_audio: 10000.0, max_sample_len_for_audio: 10000, use_mrope: false, mrope_section: [24, 20, 20],
  position_id_per_seconds: 25, subslice_shape: null, gdn_conv_kernel_dim: 4, gdn_key_head_dim: 128,
  gdn_value_head_dim: 128, gdn_num_key_heads: 16, gdn_num_value_heads: 32, use_qk_norm_in_gdn: true,
  partial_rotary_factor: 1.0, mhc_expansion_rate: 1, sinkhorn_iterations: 20, enable_mhc_lite: false, engram_layers: [],
  engram_max_ngram_size: 3, engram_num_heads: 8, engram_head_dim: 1280, engram_vocab_bases: [], engram_kernel_size: 4,
  engram_seed: 0, distill_layer_indices: null, lora_tile_size: null, jax_mx_gradient_mode: null, quantize_mtp: false,
  quantize_router_proj: true, quantize_logits_proj: false, logits_proj_quant_calibration_method: null,
  logits_proj_bwd_quant_calibration_method: null, sa_qproj_bwd_bf16: false, qwix_disable_channelwise_axes: false,
  drhs_grad_quantization_calibration_method: null, qwix_bwd_weight_grad_tile_count: 1, qwix_multipass_mode: null,
  qwix_dlhs_multipass_mode: null, qwix_drhs_multipass_mode: null, qwix_multipass_tile_size: null,
  unquantized_modules: [], weight_block_size: null, mtp_norm_main_hidden_state: false, fp8_moe: false,
  fp8_moe_fake_quant: false, moe_bwd_prequant_before_unsort: false, moe_combine_bwd_direct_qarray: false,
  eval_ragged_buffer_factor: -1.0, moe_exclude_padding_from_routing: false, moe_dropless_fallback: null,
  retry_dropless_first_steps: 0, first_phase_ragged_buffer_factor: 0.0, moe_router_input_dim: -1,
  moe_use_megatron_seq_aux_loss: false, te_moe_block: false, te_moe_disable_cudnn_gmm_fusion: false,
  te_moe_quantize_before_fsdp_all_gather: false, te_ep_overflow_check_every_n_steps: 20, te_gmm_quantization: null,
  moe_quantize_token_all_gather: false, moe_quantize_combine_bwd_method: null, moe_quantize_dispatch_fwd_method: null,
  moe_quantize_combine_fwd_method: null, moe_quantize_dispatch_bwd_method: null, moe_use_fused_gmm3d: false,
  moe_fused_gmm3d_gmm_combine: true, moe_fused_gmm3d_split_gate_bwd: true, moe_fused_gmm3d_split_dw_gate: true,
  moe_fused_gmm3d_prequant_dy: false, moe_fused_gmm3d_early_dwo_rs: false, moe_fused_gmm3d_sc_routed_gather: false,
  moe_fused_gmm3d_exact_topk_combine: false, moe_fused_gmm3d_exact_topk_out_2d: false,
  moe_fused_gmm3d_wgrad_schedule_mode: 0, moe_fused_gmm3d_inv_perm_combine: false,
  moe_fused_gmm3d_relayout_x_2d_to_3d: false, moe_fused_gmm3d_fused_quant_relayout: false,
  moe_fused_gmm3d_overlap_dcoeffs_scatter: false, moe_dropless_buffer_factor: -1.0, return_routed_experts: false,
  shard_embed_moe_on_fsdp: false, moe_weight_quantization_granularity: "per_channel", use_lineage: false,
  lineage_quantization: null, lineage_expert_permutation: null, lineage_diag_band_skip: true,
  lineage_dq_reduction_steps: 1, pipeline_bsw_in_compute_dtype: false, ulysses_qkv: "remat",
  te_moe_dispatch_remat_location: "remat", moe_x_sorted: "remat", moe_routed_output: "remat", moe_routing_maps: "remat",
  moe_packed_routing_maps: "remat", moe_tc_routing_checkpoint: "remat", gdn: "remat", gdn_states: "remat",
  gdn_cp_state: "remat", indexer_rope_interleave: false, use_index_share: false, index_share_pattern: "FSSS",
  prune_shared_indexers: null, ds41_kv_source_layers: [], ds41_index_source_layers: [], ds41_candidate_source_layer: -1,
  ds41_candidate_topk_blocks: 0, ds41_candidate_block_size: 0, ds41_compressed_rope_yarn: false,
  ds41_hc_sinkhorn_iters: 20, ds41_hc_eps: 1e-06, ds41_engram_layers: [], ds41_engram_vocab_size: 0,
  ds41_engram_max_ngram_size: 1, ds41_engram_n_heads: 0, ds41_engram_head_dim: 0, ds41_engram_pad_id: 2,
  ds41_engram_compressed_vocab_size: 0, tokenizer_trust_remote_code: false, num_data_replicas_per_process: 1,
  data_replica_index: 0, train_audio_column: "audio", eval_audio_column: "audio", use_stream_chunking: null,
  mmap_eod_id: 0, blend_index_dir: null, reset_attention_mask: true, eod_mask_loss: false,
  packing_max_segments_per_sample: 25, mmap_split_sentences: false, mmap_npy_split: null,
  diloco_bucketize_non_scanned: false, param_update_stochastic_rounding: false,
  muon_per_head_qkv: false, sa_bwd_fp8_ds: false, sa_bwd_fp8_dov: false, sa_fwd_pv_fp8: false,
  sa_context_offload_fp8: false, sa_context_device_fp8: false, audio_max_mel_frames: 3000,
  synthetic_image_height_range: [224, 2160], synthetic_image_width_range: [224, 3840],
  synthetic_num_images_per_example_range: [1, 1], rollout_weight_dtype: null, rollout_fp8_moe: false,
  elastic_global_batch_size_mode: "scaled", student_params_to_update: null,
  convert_checkpoint_if_possible: false, eval_batch_size: -1, test_batch_start_index: 0,
  train_fraction: 1.0, eval_sampling_strategy: "greedy", stop_strings: null,
  reasoning_start_token: "<reasoning>", reasoning_end_token: "</reasoning>",
  reasoning_start_token_in_prompt: false, solution_start_token: "<answer>", solution_end_token: "</answer>",
  data_template_path: "maxtext/examples/chat_templates/gsm8k_rl.json", formatting_func_path: null,
  formatting_func_kwargs: {}, lti_use_general_linear_map: false, distill_weights_copy_map: {},
  distill_student_weights_share_map: {}, attn_module_name: null, lti_layer_indices: null, use_truncation: true,
  block_diffusion_min_noise: 0.001,
  param_scan_axis: 1, fused_qkv: false, fused_mlp: false, moe_flat_fsdp_weights: false,
  rope_direct_position_freqs: false, sa_ignore_segment_ids: false, checkpoint_todelete_subdir: null,
  checkpoint_todelete_full_path: null, generate_padding_batch_train: false, generate_padding_batch_eval: false,
  float32_weight_sum: true, float32_gate_logits: false, cast_grads_after_all_reduce: false, gate_matmul_precision: null,
  ce_bf16_logits_residual: false, logits_dot_in_fp32: false, cast_logits_to_fp32: true, float32_qk_product: false,
  float32_logits: false, use_tunix_gradient_accumulation: false, sparse_matmul: true,
  generation_configs: {
    greedy: {eval_temperature: 0.01, eval_top_k: 1, eval_top_p: 1.0},
    standard: {eval_temperature: 0.7, eval_top_k: 50, eval_top_p: 0.95},
    liberal: {eval_temperature: 0.85, eval_top_k: 2000, eval_top_p: 1.0},
  },
}
# Of those, the keys whose default is not what maxdeck does, and the value that is. The default gets its own notice.
ours: {use_truncation: false, data_template_path: null}
# Their other accepted values. A few values are refused in the jobs where they matter: see config/maxtext.py.
also_accepted: {
  float32_qk_product: true, float32_logits: true, float32_gate_logits: true, gate_matmul_precision: "highest",
  rope_direct_position_freqs: true, generate_padding_batch_train: true, generate_padding_batch_eval: true,
  quantize_router_proj: false, sparse_matmul: false, use_tunix_gradient_accumulation: true,
  packing_max_segments_per_sample: 0,
}
# What stands in for some of them.
instead:
  Towers take their shape from the model, and media their size from max_image_tokens. See docs/media.md: [
    remat_policy_for_vit, image_size_for_vit, video_max_grid_t, video_max_grid_h, video_max_grid_w, posemb_type_for_vit,
    max_num_images_per_example, vision_output_length, hidden_size_for_vit, intermediate_size_for_vit,
    num_attention_heads_for_vit, num_channels_for_vit, tile_size_for_vit, patch_size_for_vit, conv_stride_for_vit,
    num_hidden_layers_for_vit, projector_input_dim_for_vit, projector_output_dim_for_vit, rope_theta_for_vit,
    vision_output_dim_for_vit, pixel_shuffle_ratio_for_vit, projector_dropout_for_vit, spatial_merge_size_for_vit,
    out_hidden_size_for_vit, temporal_patch_size_for_vit, num_position_embeddings_for_vit,
    deepstack_visual_indexes_for_vit, d_model_for_audio, encoder_attention_heads_for_audio, encoder_ffn_dim_for_audio,
    encoder_layers_for_audio, attention_dropout_for_audio, activation_dropout_for_audio, activation_function_for_audio,
    num_mel_bins_for_audio, max_source_positions_for_audio, scale_embedding_for_audio, n_window_for_audio,
    n_window_infer_for_audio, conv_chunksize_for_audio, downsample_hidden_size_for_audio, output_dim_for_audio,
    num_conv_layers_for_audio, max_timescale_for_audio, max_sample_len_for_audio, use_mrope, mrope_section,
    position_id_per_seconds,
  ]
  The model's config decides this. Name one in model_name, or edit it with architecture.KEY=value: [
    mlp_activations, routed_score_func, routed_bias, mlp_bias, inhomogeneous_layer_cycle_interval, attention_type,
    share_kv_projections, attention_bias, attention_sink, use_post_attn_norm, use_post_ffw_norm, v_norm_with_scale,
    qk_norm_with_scale, use_indexer, compressed_rope_max_timescale, rope_linear_scaling_factor, rope_use_scale,
    global_rope_max_timescale, global_rope_proportion, local_rope_proportion, max_position_embeddings,
    original_max_position_embeddings, rope_factor, beta_fast, beta_slow, mscale, rope_interleave, rope_truncate,
    rope_attention_scaling, temperature_tuning, use_qk_norm_in_gdn,
  ]
  Old checkpoints are deleted, not moved. max_num_checkpoints_to_keep says how many stay: [
    checkpoint_todelete_subdir, checkpoint_todelete_full_path,
  ]
  MaxText's checkpoints are read and written in its default layout: [
    param_scan_axis, fused_qkv, fused_mlp, moe_flat_fsdp_weights,
  ]
  The head multiplies in dtype and keeps float32 logits. dtype=float32 makes all of it float32: [
    logits_dot_in_fp32, cast_logits_to_fp32, ce_bf16_logits_residual,
  ]
  Routers, attention's scores and the sum over experts are always in float32: [
    float32_qk_product, float32_logits, float32_gate_logits, gate_matmul_precision, float32_weight_sum,
  ]
  A batch that the data cannot fill is always padded: [generate_padding_batch_train, generate_padding_batch_eval]
  Use weight_decay_roles: [adamw_mask]
  Use trainable_parameters_mask, with maxdeck's names of the weights: [student_params_to_update]
  Use router_replay=true: [return_routed_experts]
  Use custom_mesh_and_rule=shard-exp-on-fsdp: [shard_exp_on_fsdp]
  Give the adapter in load_parameters_path or lora_restore_path: [lora_input_adapters_path, hf_lora_adapter_path]
  Give the model's hub id in load_parameters_path: [convert_checkpoint_if_possible]
  Chat templates apply in sft, dpo, rl and chat without it: [use_chat_template]
  Put the prompt in the rows: [default_prompt]
  Name the field audio: [train_audio_column, eval_audio_column]
  remat_policy=custom places query_proj, key_proj, value_proj, context, out_proj, mlpwi and mlpwo: [
    indexer_cutoff_threshold, mlpwi_0, mlpwi_1, moe_mlpwi_0, moe_mlpwi_1, moe_mlpwo, kv_proj, qkv_proj, query_wa_proj,
    kv_wa_proj, mla_q, mla_kv, attention_out, engram, ulysses_qkv, te_moe_dispatch_remat_location, moe_x_sorted,
    moe_routed_output, moe_routing_maps, moe_packed_routing_maps, moe_tc_routing_checkpoint, gdn, gdn_states,
    gdn_cp_state,
  ]
  Rewards of your own go in reward_functions_path: [
    reasoning_start_token, reasoning_end_token, reasoning_start_token_in_prompt,
    solution_start_token, solution_end_token,
  ]
  In training on text, a long document is split and loses nothing: [use_truncation]
  Prompts go through the chat template alone. Ask for <answer> tags in system_prompt: [data_template_path]
  The count of a block's masked tokens is drawn evenly, and is never 0: [block_diffusion_min_noise]
  distill_beta compares the last hidden states: [distill_layer_indices]

# MaxText's default for the keys that we share, where ours differs.
defaults: {
  grain_worker_count: 1, elastic_timeout_seconds: 300, elastic_min_slice_count: -1, model_name: "default",
  normalization_layer_epsilon: 1e-05, save_checkpoint_on_start: true, max_num_checkpoints_to_keep: null,
  dtype: "bfloat16", decoder_block: "llama2", weight_dtype: "float32", base_emb_dim: 2048, base_num_query_heads: 16,
  base_num_kv_heads: 16, base_mlp_dim: 7168, base_num_decoder_layers: 16, head_dim: 128, remat_policy: "full",
  scan_layers: true, attention: "autoselected", base_output_directory: null, jax_cache_dir: "~/jax_cache",
  hardware: "tpu", ici_fsdp_parallelism: -1, sft_train_on_completion_only: false, vocab_size: 32000,
  per_device_batch_size: 12.0, eval_data_columns: ["text"], num_epoch: 1, max_segments_per_seq: -1,
  dataset_type: "synthetic", steps: 150001, max_target_length: 2048, trainable_position_size: -1, rope_type: "default",
  normalize_embedding_logits: true, rope_max_timescale: 10000, eval_interval: -1, wandb_project_name: "maxtext",
  dcn_data_parallelism: -1, num_layers_per_pipeline_stage: 1, enable_diloco: false, enable_prefix_caching: false,
  logits_via_embedding: false, use_multimodal: false, use_audio: false, rollout_tensor_parallelism: -1,
  context_parallel_strategy: "all_gather", sa_use_fused_bwd_kernel: false, wi_tile_fwd_batch_seq: 512,
  wi_tile_fwd_embed_dim: 1024, wi_tile_fwd_mlp_dim: 1024, wi_tile_dlhs_batch_seq: 512, wi_tile_dlhs_embed_dim: 1024,
  wi_tile_dlhs_mlp_dim: 1024, wi_tile_drhs_batch_seq: 512, wi_tile_drhs_embed_dim: 1024, wi_tile_drhs_mlp_dim: 1024,
  wo_tile_fwd_batch_seq: 512, wo_tile_fwd_embed_dim: 1024, wo_tile_fwd_mlp_dim: 1024, wo_tile_dlhs_batch_seq: 512,
  wo_tile_dlhs_embed_dim: 1024, wo_tile_dlhs_mlp_dim: 1024, wo_tile_drhs_batch_seq: 512, wo_tile_drhs_embed_dim: 1024,
  wo_tile_drhs_mlp_dim: 1024, sa_block_q: 512, sa_block_kv: 512, sa_block_kv_compute: 512, sa_block_q_dkv: 512,
  sa_block_kv_dkv: 512, sa_block_kv_dkv_compute: 512, sa_block_q_dq: 512, sa_block_kv_dq: 512,
  ragged_buffer_factor: -1.0,
}
# The same for its post-training configs, against our templates of those names.
job_defaults:
  sft: {
    train_data_columns: ["messages"], eval_data_columns: ["messages"], dataset_type: "hf", train_split: "train_sft",
    hf_path: "HuggingFaceH4/ultrachat_200k", hf_eval_split: "test_sft", lora_rank: 0,
  }
  dpo: {
    model_name: "qwen3-0.6b", tokenizer_path: "src/maxtext/assets/tokenizers/qwen3-tokenizer",
    per_device_batch_size: 2.0, train_data_columns: ["chosen", "rejected"], eval_data_columns: ["chosen", "rejected"],
    packing: false, dataset_type: "hf", hf_path: "Anthropic/hh-rlhf", hf_eval_split: "test", steps: 10,
    learning_rate: 5e-07, max_target_length: 512, gradient_clipping_threshold: 10.0, eval_interval: 5, eval_steps: 2,
  }
  distillation: {
    model_name: "llama3.1-8b", checkpoint_period: 2000, tokenizer_path: "meta-llama/Llama-3.1-8B",
    per_device_batch_size: 2, dataset_type: "hf", hf_path: "OptimalScale/ClimbMix", steps: 200000,
    learning_rate_schedule_steps: 200000, max_target_length: 2048,
  }
  rl: {
    async_checkpointing: false, checkpoint_period: 50, max_num_checkpoints_to_keep: 10, weight_dtype: "bfloat16",
    remat_policy: "custom", decoder_layer_input: "offload", query_proj: "offload", key_proj: "offload",
    value_proj: "offload", attention: "dot_product", num_epoch: 1, dataset_name: "openai/gsm8k",
    eval_dataset_name: "openai/gsm8k", eval_split: "test", skip_jax_distributed_system: true, data_shuffle_seed: 42,
    gradient_clipping_threshold: 0.1, decode_sampling_nucleus_p: 1.0, decode_sampling_top_k: 50,
    decode_sampling_temperature: 0.9, eval_interval: 10, rollout_tensor_parallelism: 1, num_generations: 2,
    grpo_beta: 0.08, batch_size: 1, num_batches: 4, eval_steps: 5, hf_name: "main", trainer_devices_fraction: 0.5,
    sampler_devices_fraction: 0.5,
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
