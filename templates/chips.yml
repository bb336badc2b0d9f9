# Dense bfloat16 peaks, as published, for one JAX device (half a chip on TPU 7x). MFU is measured against these.
# TPU figures are Google Cloud's; GPU figures are those compiled in stas00/ml-engineering.
# A TPU's kind must match whole; a GPU's is matched as a prefix, in this order.
- {name: v4, kinds: [TPU v4], tflops: 275, pci_device: "0x005e"}
- {name: v5e, kinds: [TPU v5 lite, TPU v5e], tflops: 197, pci_device: "0x0063"}
- {name: v5p, kinds: [TPU v5, TPU v5p], tflops: 459, pci_device: "0x0062"}
- {name: v6e, kinds: [TPU v6 lite, TPU v6e], tflops: 918, pci_device: "0x006f"}
- {name: 7x, kinds: [TPU7x], tflops: 1153.5, pci_device: "0x0076"}
- {name: a100, kinds: [NVIDIA A100], tflops: 312}
- {name: h100-pcie, kinds: [NVIDIA H100 PCIe], tflops: 756}
- {name: h100, kinds: [NVIDIA H100 80GB, NVIDIA H100 SXM], tflops: 989}
- {name: h200-nvl, kinds: [NVIDIA H200 NVL], tflops: null}
- {name: h200, kinds: [NVIDIA H200], tflops: 989}
- {name: b200, kinds: [NVIDIA B200], tflops: 2250}
