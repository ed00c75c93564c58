"""Which device the lessons run on."""

import os

import torch

VARIABLE = "GRADCLINIC_DEVICE"


def device() -> torch.device:
    """`cuda` if there is one, else `cpu`. The variable GRADCLINIC_DEVICE overrides."""
    wanted = os.environ.get(VARIABLE, "").strip()
    if not wanted:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(wanted.lower())
    except RuntimeError:
        raise ValueError(f"{VARIABLE}={wanted} names no device. Try cpu or cuda.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"{VARIABLE}={wanted}, but PyTorch sees {count} GPU(s) on this machine.")
    return chosen
