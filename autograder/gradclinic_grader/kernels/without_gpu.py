"""Code with a GPU typed into it, as it would be written for the CPU that grades it.

The rewriting is by text, and could spoil a line such as `x.device.type == "cuda"`. So it is used
only for a second try at tests that have failed already, in a notebook that missed a GPU.
"""

import re

NO_GPU = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|CUDA driver|CUDA backend"
    r"|torch\.cuda\.\w+ not available|_cuda_\w+'|\b(CUDA|MPS)' backend|support for mps devices"
)
_ARGUMENTS = r"\((?:[^()\n]|\([^()\n]*\))*\)"
_REWRITES = {
    r"\.cuda" + _ARGUMENTS: ".cpu()",
    r"""(?<![=!]= )(?<![=!]=)f?(["'])(?:cuda|mps)(?::[^"'\n]*)?\1(?! in )""": r"\1cpu\1",
    r"\btorch\.cuda\.(?=[A-Z]\w*Tensor\b)": "torch.",
    r"\btorch\.cuda\.(?:synchronize|set_device|get_device_name|reset_\w+)" + _ARGUMENTS: "None",
}


def for_the_cpu(source: str) -> str:
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    return source
