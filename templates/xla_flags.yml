# The flags that a command sets before it opens a chip: for libtpu by the TPU's name, and for XLA under `gpu`.
# `collectives` are added on more than one device. The flags are among those of MaxText's recipes for each chip, and
# none has been timed here. An unknown flag aborts the process, so each must exist in every supported version of JAX.
v4:
  collectives: [--xla_enable_async_all_gather=true]
v5e:
  collectives:
    - --xla_enable_async_all_gather=true
    - --xla_tpu_overlap_compute_collective_tc=true
    - --xla_tpu_enable_data_parallel_all_reduce_opt=true
    - --xla_tpu_data_parallel_opt_different_sized_ops=true
    # This is the only chip for which libtpu accepts the fusion of collectives.
    - --xla_tpu_enable_async_collective_fusion=true
    - --xla_tpu_enable_async_collective_fusion_fuse_all_gather=true
    - --xla_tpu_enable_async_collective_fusion_multiple_steps=true
v5p:
  collectives:
    - --xla_enable_async_all_gather=true
    - --xla_tpu_overlap_compute_collective_tc=true
    - --xla_tpu_enable_data_parallel_all_reduce_opt=true
    - --xla_tpu_data_parallel_opt_different_sized_ops=true
    - --xla_enable_async_collective_permute=true
v6e:
  always:
    - --xla_tpu_scoped_vmem_limit_kib=98304
    # The scheduler overlaps offloading to the host with compute. An automatic remat policy is chosen only after the
    # chips are open, so every job gets these. MaxText's flags for pipelining are left to gather_weights_ahead, and its
    # removal of optimization barriers is left out, since remat relies on those.
    - --xla_tpu_enable_all_experimental_scheduler_features=true
    - --xla_tpu_host_transfer_overlap_limit=24
    - --xla_lhs_prioritize_async_depth_over_stall=ENABLED
    - --xla_max_concurrent_host_send_recv=100
    - --xla_latency_hiding_scheduler_rerun=2
  collectives:
    - --xla_enable_async_all_gather=true
    - --xla_tpu_overlap_compute_collective_tc=true
    - --xla_tpu_enable_data_parallel_all_reduce_opt=true
    - --xla_tpu_data_parallel_opt_different_sized_ops=true
    # These layouts let an all-reduce and a slice fuse into a reduce-scatter.
    - --xla_tpu_use_minor_sharding_for_major_trivial_input=true
    - --xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1
    - --xla_tpu_assign_all_reduce_scatter_layout=true
    # The SparseCores take the all-reduces.
    - --xla_tpu_enable_sparse_core_collective_offload_all_reduce=true
    - --xla_tpu_use_tc_device_shape_on_sc=true
    - --xla_sc_enable_instruction_fusion=false
    - --xla_sc_disjoint_spmem=false
    - --xla_sc_disable_megacore_partitioning=true
7x:  # Its SparseCores take the collectives by default.
  always: [--xla_tpu_scoped_vmem_limit_kib=65536]
  collectives:
    - --xla_tpu_enable_data_parallel_all_reduce_opt=true
    - --xla_tpu_data_parallel_opt_different_sized_ops=true
gpu:
  collectives:
    - --xla_gpu_enable_latency_hiding_scheduler=true
    - --xla_gpu_all_reduce_combine_threshold_bytes=1073741824
    - --xla_gpu_all_gather_combine_threshold_bytes=134217728
    - --xla_gpu_reduce_scatter_combine_threshold_bytes=134217728
    # JAX 0.12 also spells these --xla_gpu_pipeline_all_gather=on and so on, on which 0.10 aborts.
    - --xla_gpu_enable_pipelined_all_gather=true
    - --xla_gpu_enable_pipelined_reduce_scatter=true
    - --xla_gpu_enable_pipelined_all_reduce=true
    - --xla_gpu_enable_while_loop_double_buffering=true
