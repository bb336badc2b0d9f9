# What XLA's GPU compiler needs to know of a card that is not attached. The keys are fields of its GpuDeviceInfoProto.
# The figures are those of the SXM cards in openxla/xla, under xla/backends/gpu/target_config/specs.
all: {threads_per_warp: 32, threads_per_block_limit: 1024, threads_per_core_limit: 2048,
  block_dim_limit_x: 2147483647, block_dim_limit_y: 65535, block_dim_limit_z: 65535,
  registers_per_block_limit: 65536, registers_per_core_limit: 65536, shared_memory_per_block: 49152}
a100: {cuda_compute_capability: {major: 8},
  core_count: 108, fpus_per_core: 64, clock_rate_ghz: 1.41,
  shared_memory_per_core: 167936, shared_memory_per_block_optin: 166912, l2_cache_size: 41943040,
  device_memory_size: 85100068864, memory_bandwidth: 2039040000000}
h100: {cuda_compute_capability: {major: 9, feature_extension: ACCELERATED_FEATURES},
  core_count: 132, fpus_per_core: 128, clock_rate_ghz: 1.98,
  shared_memory_per_core: 233472, shared_memory_per_block_optin: 232448, l2_cache_size: 52428800,
  device_memory_size: 84942979072, memory_bandwidth: 3352320000000}
h200: {cuda_compute_capability: {major: 9, feature_extension: ACCELERATED_FEATURES},
  core_count: 132, fpus_per_core: 128, clock_rate_ghz: 1.98,
  shared_memory_per_core: 233472, shared_memory_per_block_optin: 232448, l2_cache_size: 52428800,
  device_memory_size: 151397597184, memory_bandwidth: 4800000000000}
b200: {cuda_compute_capability: {major: 10, feature_extension: ACCELERATED_FEATURES},
  core_count: 148, fpus_per_core: 128, clock_rate_ghz: 1.965,
  shared_memory_per_core: 233472, shared_memory_per_block_optin: 232448, l2_cache_size: 132644864,
  device_memory_size: 191502876672, memory_bandwidth: 7672320000000}
