"""How the CUDA provider must be set up for a bundle. Triton Inference Server takes the first part too."""

from blockc.bundle.manifest import Manifest

# Bits of the option `sdpa_kernel`. cuDNN's kernel is left out: it builds a graph for each new length.
_FLASH, _MEMORY_EFFICIENT, _MATH = 1, 2, 16


def provider_settings(manifest: Manifest) -> dict[str, str]:
    return {"use_tf32": str(int(manifest.tf32)), "sdpa_kernel": str(_FLASH | _MEMORY_EFFICIENT | _MATH)}


def session_settings(manifest: Manifest) -> dict[str, str]:
    """Without this, `MatMulNBits` dequantises its whole matrix at every call of more than a few rows."""
    return {"ep.cuda.fpa_intb_gemm": "1"} if manifest.quantization else {}
