"""The makers' figures for dense 16-bit matrix arithmetic, against which MFU is stated."""

import re

# The first that the name matches, in TFLOP/s. PyTorch sees each of an MI250's two dies as a GPU.
_PEAKS = {
    "MIG": None,
    "GB200": 2500,
    "B200": 2250,
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"A[18]00": 312,
    "L40S": 362,
    "L40": 181,
    "A40": 150,
    "A10G": 70,
    "A10": 125,
    "L4": 121,
    r"V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    r"RTX 4090(?! Laptop)": 165,
    r"RTX 3090(?! Ti)": 71,
    "MI300X": 1307,
    "MI210": 181,
    "MI250X": 191,
    "MI250": 181,
}


def peak_flops(gpu_name: str) -> float | None:
    teraflops = next((peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", gpu_name)), None)
    return None if teraflops is None else teraflops * 1e12
