"""The published peak rates of TPUs and common GPUs, from Google's and NVIDIA's data sheets."""

from typing import NamedTuple


class Peak(NamedTuple):
    flops: float  # per second, in dense bfloat16 matrix products
    bandwidth: float  # bytes per second, between the device and its memory
    links: float = 32e9  # bytes per second that it can send: by PCIe 4, by NVLink, or both ways round a ring of TPUs


# By `jax.Device.device_kind`.
PEAKS = {
    "TPU v4": Peak(275e12, 1200e9, 90e9),
    "TPU v5 lite": Peak(197e12, 819e9, 100e9),  # v5e
    "TPU v5": Peak(459e12, 2765e9, 200e9),  # v5p
    "TPU v6 lite": Peak(918e12, 1640e9, 200e9),  # v6e
    "TPU7x": Peak(1153.5e12, 3690e9, 100e9),  # half a chip, which is what JAX calls a device
    "NVIDIA A10": Peak(125e12, 600e9),
    "NVIDIA A40": Peak(150e12, 696e9),
    "NVIDIA A100-PCIE-40GB": Peak(312e12, 1555e9),
    "NVIDIA A100-SXM4-40GB": Peak(312e12, 1555e9, 300e9),
    "NVIDIA A100 80GB PCIe": Peak(312e12, 1935e9),
    "NVIDIA A100-SXM4-80GB": Peak(312e12, 2039e9, 300e9),
    "NVIDIA L4": Peak(121e12, 300e9),
    "NVIDIA L40S": Peak(362e12, 864e9),
    "NVIDIA H100 PCIe": Peak(756e12, 2000e9, 64e9),
    "NVIDIA H100 NVL": Peak(835e12, 3900e9, 64e9),
    "NVIDIA H100 80GB HBM3": Peak(989e12, 3350e9, 450e9),
    "NVIDIA H200": Peak(989e12, 4800e9, 450e9),
    "NVIDIA B200": Peak(2250e12, 8000e9, 900e9),
}
