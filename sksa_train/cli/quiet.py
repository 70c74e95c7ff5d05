"""What the libraries print that tells our users nothing."""

import logging
import os
import warnings

# By logger. Their other lines, such as that a rank had to be killed, still show.
_ROUTINE = {
    "torch.utils.cpp_extension": "No CUDA runtime is found",
    "torch.distributed.run": "Setting OMP_NUM_THREADS",
    "torch.distributed.elastic.agent.server.api": "death signal, shutting down",
    "torch.distributed.elastic.multiprocessing.api": "closing signal",
}


def quieten_libraries() -> None:
    warnings.filterwarnings("ignore", module=r"(megatron|deepspeed)\.")
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*/(megatron|deepspeed)/")  # named by file
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    for logger, phrase in _ROUTINE.items():
        hide_lines(logger, phrase)


def hide_lines(logger: str, phrase: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: phrase not in str(record.msg))
