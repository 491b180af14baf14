"""Loading GPT-OSS checkpoints in MXFP4 so that their experts stay packed."""

from typing import Any

from .experts import PackedExperts


def mxfp4_config() -> Any:
    """The `quantization_config` with which `from_pretrained` runs an MXFP4 checkpoint on these kernels.

    The experts keep the checkpoint's own bytes, on any device, and `save_pretrained` writes them back.
    """
    try:
        from transformers import __version__
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ImportError("mxfp4_config needs transformers: pip install 'polykernel[models]'") from error
    if int(__version__.partition(".")[0]) < 5:
        raise ImportError(f"mxfp4_config needs transformers 5 or newer, and this is {__version__}")
    from .quantizer import Mxfp4Config

    return Mxfp4Config()
