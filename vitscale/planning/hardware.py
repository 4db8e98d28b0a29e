"""Published figures of GPUs."""

# Dense bf16 FLOP/s, by a part of the name that CUDA reports. The first match counts.
_BF16_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def bf16_peak(gpu_name: str) -> float | None:
    return next((peak for part, peak in _BF16_PEAKS.items() if part in gpu_name), None)
