# Published figures, none measured here. Those on a row's second line are for one JAX device: half a chip on TPU 7x.
#
#   tflops      dense bfloat16 peak, which MFU is measured against
#   memory      GiB that a program may use: what libtpu's compiler allows, or 90% of a GPU's
#   bandwidth   of that memory, GB/s
#   link        GB/s both ways: along one axis of a TPU's torus, or a GPU's to the others in its host
#   network     GB/s one way, to another slice or GPU host. For GPUs it assumes a 400 Gbit/s card each (200 on A100).
#   pcie        GB/s to the host's memory
#   efficiency  the share of the peak that a step's arithmetic reaches. docs/planning.md says how it was chosen.
#   formats     the 8-bit formats that it multiplies faster than bfloat16, if not just int8 and fp8
#
# Sources: Google Cloud's TPU pages and its ml-workload-debugging-wiki; jax-ml/scaling-book for links and PCIe;
# MaxText's accelerator_to_spec_map.py for slice shapes; stas00/ml-engineering for GPUs. For the L4, L40S and RTX cards,
# resellers' and other projects' quotations of NVIDIA's data sheets and architecture whitepapers. An RTX card's peak is
# with float32 accumulation.
#
# A TPU's kind must match whole; a GPU's is matched as a prefix, in this order. A slice's name counts `counted` for each
# chip. `shapes` are the slices that are smaller than a cube of 4x4x4 chips, and `cubes` the sizes of the others.
- {name: v4, kinds: [TPU v4], pci_device: "0x005e", counted: 2, formats: [],
   tflops: 275, memory: 30.7, bandwidth: 1200, link: 90, network: 3.125, pcie: 15, efficiency: 0.76,
   shapes: &small [2x2x1, 2x2x2, 2x2x4, 2x4x4], cubes: [1, 2, 3, 4, 8, 12, 16, 32]}
- {name: v5e, kinds: [TPU v5 lite, TPU v5e], pci_device: "0x0063", formats: [int8],
   tflops: 197, memory: 15.7, bandwidth: 819, link: 90, network: 3.125, pcie: 15, efficiency: 0.85,
   shapes: &flat [1x1, 2x2, 2x4, 4x4, 4x8, 8x8, 8x16, 16x16]}
- {name: v5p, kinds: [TPU v5, TPU v5p], pci_device: "0x0062", counted: 2, formats: [int8],
   tflops: 459, memory: 95.7, bandwidth: 2765, link: 180, network: 6.25, pcie: 15, efficiency: 0.85,
   shapes: *small, cubes: [108, 140], every_cube_to: 96}
- {name: v6e, kinds: [TPU v6 lite, TPU v6e], pci_device: "0x006f", formats: [int8],
   tflops: 918, memory: 31.2, bandwidth: 1638, link: 180, network: 12.5, pcie: 32, efficiency: 0.6,
   shapes: *flat}
- {name: 7x, kinds: [TPU7x], pci_device: "0x0076", counted: 2, devices: 2, formats: [fp8],
   tflops: 1153.5, memory: 94.7, bandwidth: 3690, link: 100, network: 6.25, pcie: 16, efficiency: 0.65,
   shapes: [1x1x1, 2x2x1, 2x2x2, 2x2x4, 2x4x4], cubes: [108, 128, 140, 144], every_cube_to: 96}
- {name: a100, kinds: [NVIDIA A100], formats: [int8],
   tflops: 312, memory: 71.3, bandwidth: 2000, link: 600, network: 25, pcie: 15, efficiency: 0.7}
- {name: h100-pcie, kinds: [NVIDIA H100 PCIe], tflops: 756}
- {name: h100, kinds: [NVIDIA H100 80GB, NVIDIA H100 SXM],
   tflops: 989, memory: 71.3, bandwidth: 3350, link: 900, network: 50, pcie: 32, efficiency: 0.6}
- {name: h200-nvl, kinds: [NVIDIA H200 NVL], tflops: null}
- {name: h200, kinds: [NVIDIA H200],
   tflops: 989, memory: 125, bandwidth: 4800, link: 900, network: 50, pcie: 32, efficiency: 0.6}
- {name: b200, kinds: [NVIDIA B200], formats: [int8, fp8, mxfp8],
   tflops: 2250, memory: 160, bandwidth: 8000, link: 1800, network: 50, pcie: 32, efficiency: 0.6}

# Cards that only PCIe joins. Their network assumes 100 Gbit/s for a host of eight, and their efficiency is the H100's.
# ECC takes a sixteenth of an L4's or an L40S's memory.
- {name: l40s, kinds: [NVIDIA L40S],
   tflops: 362, memory: 40.5, bandwidth: 864, link: 64, network: 1.56, pcie: 15, efficiency: 0.6}
- {name: l40, kinds: [NVIDIA L40], tflops: 181}
- {name: l4, kinds: [NVIDIA L4],
   tflops: 121, memory: 20.2, bandwidth: 300, link: 64, network: 1.56, pcie: 15, efficiency: 0.6}
- {name: rtx-variants, tflops: null, kinds: [NVIDIA GeForce RTX 3090 Ti, NVIDIA GeForce RTX 4090 D,
   NVIDIA GeForce RTX 4090 Laptop, NVIDIA GeForce RTX 5090 D, NVIDIA GeForce RTX 5090 Laptop]}
- {name: rtx3090, kinds: [NVIDIA GeForce RTX 3090], formats: [int8],
   tflops: 71.2, memory: 21.6, bandwidth: 936, link: 64, network: 1.56, pcie: 15, efficiency: 0.6}
- {name: rtx4090, kinds: [NVIDIA GeForce RTX 4090],
   tflops: 165.2, memory: 21.6, bandwidth: 1008, link: 64, network: 1.56, pcie: 15, efficiency: 0.6}
- {name: rtx5090, kinds: [NVIDIA GeForce RTX 5090],
   tflops: 209.5, memory: 28.8, bandwidth: 1792, link: 128, network: 1.56, pcie: 32, efficiency: 0.6}
