# Each chip's names in GKE (label), XPK, Compute Engine (machine) and SkyPilot (sky), and a TPU VM's software (runtime).
# A TPU without a runtime is not offered by the Cloud TPU API.
v4: {label: tpu-v4-podslice, xpk: v4, machine: ct4p-hightpu, sky: tpu-v4, runtime: tpu-ubuntu2204-base}
v5e: {label: tpu-v5-lite-podslice, xpk: v5litepod, machine: ct5lp-hightpu, sky: tpu-v5litepod, runtime: v2-alpha-tpuv5-lite}
v5p: {label: tpu-v5p-slice, xpk: v5p, machine: ct5p-hightpu, sky: tpu-v5p, runtime: v2-alpha-tpuv5}
v6e: {label: tpu-v6e-slice, xpk: v6e, machine: ct6e-standard, sky: tpu-v6e, runtime: v2-alpha-tpuv6e}
7x: {label: tpu7x, xpk: tpu7x, machine: tpu7x-standard}
a100: {sky: A100-80GB}
h100: {sky: H100}
h200: {sky: H200}
b200: {sky: B200}
l40s: {sky: L40S}
l4: {sky: L4}
rtx3090: {sky: RTX3090}
rtx4090: {sky: RTX4090}
rtx5090: {sky: RTX5090}
