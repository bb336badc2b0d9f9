# Each TPU's names in GKE (label), XPK and Compute Engine (machine).
v4: {label: tpu-v4-podslice, xpk: v4, machine: ct4p-hightpu}
v5e: {label: tpu-v5-lite-podslice, xpk: v5litepod, machine: ct5lp-hightpu}
v5p: {label: tpu-v5p-slice, xpk: v5p, machine: ct5p-hightpu}
v6e: {label: tpu-v6e-slice, xpk: v6e, machine: ct6e-standard}
7x: {label: tpu7x, xpk: tpu7x, machine: tpu7x-standard}
