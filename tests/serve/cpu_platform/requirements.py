"""Prints the installed vLLM's requirements, but for those that only a GPU, or sound and video, have any use for."""

from importlib.metadata import requires

LEFT_OUT = (
    *(
        "fastsafetensors",
        "flashinfer",
        "humming",
        "instanttensor",
        "nvidia-",
        "nvtx",
        "quack",
        "tilelang",
        "tokenspeed",
    ),
    *("PyNvVideoCodec", "torchaudio", "torchcodec"),
)
print(*(x for x in requires("vllm") if "extra ==" not in x and not x.startswith(LEFT_OUT)), sep="\n")
