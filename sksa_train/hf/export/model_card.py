"""An export's README."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import yaml

from sksa_train.families.registry import is_stock
from sksa_train.hf.export.runtimes import describe_runtimes
from sksa_train.model.attention.kinds import KINDS
from sksa_train.model.config import ModelConfig

_FOR_KSA = """This folder is in the format of the KSA v2 runtime. Copy that runtime's Python files into it, and load it
with `AutoModelForCausalLM` and `trust_remote_code=True`. Stock Qwen3 code would compute something else."""
_INT8 = """
It is quantised to W8A8, in the `compressed-tensors` layout: attention and MLP projections and experts are int8 with one
scale per output channel, and their inputs are rounded to int8 per token. Against the floating-point model:

"""
_SAMPLE = """
`verification/sample.safetensors` holds `input_ids`, and what these weights give in fp32 at its `positions`: the
`logits`, and any `routes.<layer>` and `experts.<layer>`. A port to another engine can be checked against it.
"""


def model_card(
    config: ModelConfig,
    n_parameters: int,
    dtype: str,
    for_ksa: bool,
    verified: bool,
    int8_figures: Sequence[str] | None,
    origin: dict[str, Any],
) -> str:
    """`int8_figures` are the lines that say what quantising changed, if the export is int8.

    `origin` has the header's keys for the licence and the `base_model`.
    """
    int8 = int8_figures is not None
    counts = Counter(KINDS[layer.kind].title for layer in config.layer_specs)
    trust = "" if is_stock(config, int8) and not (int8 and config.expert_layers) else ", trust_remote_code=True"
    loading = f"""```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(folder{trust})
```"""
    if trust:
        loading += "\n\nIt needs torch, transformers, safetensors and einops. On a GPU it uses Triton."
    elif int8:
        loading += "\n\nIt needs the compressed-tensors package."
    experts, moe = "", config.moe
    if config.expert_layers:
        experts = f"\n- Experts: {moe.top_k} of {moe.experts} per token, in {len(config.expert_layers)} of the layers"
    runtimes = "\n".join(f"- {line}" for line in describe_runtimes(config, for_ksa, int8))
    figures = "".join(f"- {line}\n" for line in int8_figures or ())
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"} | origin
    base = f"\n- Base model: `{origin['base_model']}`" if "base_model" in origin else ""
    budgets = "".join(
        f"\n- {KINDS[kind].title} budget: {x.budget:,} selected tokens and a window of {x.local_window:,}"
        for kind, x in {layer.kind: layer.routed for layer in config.layer_specs}.items()
        if x
    )
    if config.indexers != config.routed_layers:
        budgets += f"\n- Indexers: {len(config.indexers)}, whose routes {len(config.routed_layers)} layers share"
    return f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# A causal language model exported by sksa-train

- Parameters: {n_parameters:,}, in {"int8 and " if int8 else ""}{dtype}
- Layers: {", ".join(f"{count} {kind}" for kind, count in counts.items())}{experts}{budgets}
- Longest sequence: {config.max_position_embeddings:,} tokens{base}

{_FOR_KSA if for_ksa else loading}

Runtimes that can load this model:

{runtimes}
{_INT8 + figures if int8 else ""}{_SAMPLE if verified else ""}"""
