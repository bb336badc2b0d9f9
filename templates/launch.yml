# For each chip: the XLA flags that `maxdeck launch` sets, and its names in GKE (label), XPK and Compute Engine (machine).
# The flags are among those of MaxText's benchmarks. They overlap collectives with compute; none has been timed here.
v4:
  label: tpu-v4-podslice
  xpk: v4
  machine: ct4p-hightpu
  flags: [--xla_enable_async_all_gather=true]
v5e:  # The only chip for which libtpu accepts the fusion of collectives.
  label: tpu-v5-lite-podslice
  xpk: v5litepod
  machine: ct5lp-hightpu
  flags: [
    --xla_enable_async_all_gather=true, --xla_tpu_overlap_compute_collective_tc=true,
    --xla_tpu_enable_data_parallel_all_reduce_opt=true, --xla_tpu_data_parallel_opt_different_sized_ops=true,
    --xla_tpu_enable_async_collective_fusion=true, --xla_tpu_enable_async_collective_fusion_fuse_all_gather=true,
    --xla_tpu_enable_async_collective_fusion_multiple_steps=true,
  ]
v5p:
  label: tpu-v5p-slice
  xpk: v5p
  machine: ct5p-hightpu
  flags: [
    --xla_enable_async_all_gather=true, --xla_tpu_overlap_compute_collective_tc=true,
    --xla_tpu_enable_data_parallel_all_reduce_opt=true, --xla_tpu_data_parallel_opt_different_sized_ops=true,
    --xla_enable_async_collective_permute=true,
  ]
v6e:
  label: tpu-v6e-slice
  xpk: v6e
  machine: ct6e-standard
  flags: [
    --xla_enable_async_all_gather=true, --xla_tpu_overlap_compute_collective_tc=true,
    --xla_tpu_enable_data_parallel_all_reduce_opt=true, --xla_tpu_data_parallel_opt_different_sized_ops=true,
    --xla_tpu_scoped_vmem_limit_kib=98304,
  ]
7x:  # Its SparseCores take the collectives by default.
  label: tpu7x
  xpk: tpu7x
  machine: tpu7x-standard
  flags: [
    --xla_tpu_enable_data_parallel_all_reduce_opt=true, --xla_tpu_data_parallel_opt_different_sized_ops=true,
    --xla_tpu_scoped_vmem_limit_kib=65536,
  ]
gpu:
  flags: [
    --xla_gpu_enable_latency_hiding_scheduler=true, --xla_gpu_all_reduce_combine_threshold_bytes=1073741824,
    --xla_gpu_all_gather_combine_threshold_bytes=134217728, --xla_gpu_reduce_scatter_combine_threshold_bytes=134217728,
  ]
