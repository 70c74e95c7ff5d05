"""The language model within a multimodal checkpoint. On text alone, these wrappers compute just what it does."""

from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.keys.checks import Keys, stated_keys

# These describe the whole checkpoint, so where the wrapper states one it holds for the language model too.
_FROM_WRAPPER = (
    *("dtype", "torch_dtype", "quantization_config", "transformers_weights"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_TIE = "tie_word_embeddings"


def language_model_keys(file: Keys, usual_type: str, has_head: bool = False) -> dict[str, Any]:
    """The `config.json` that the language model would have by itself. Unless it names one, it has the `usual_type`.

    `has_head` says that the weights are known to hold a head, which is then untied unless the file states a tie.
    """
    from transformers import CONFIG_MAPPING

    if not isinstance(text := file.get("text_config"), dict):
        raise UserError(f"text_config is {text!r}; a {file['model_type']} model needs its language model's keys there")
    keys = {"model_type": usual_type} | text | stated_keys({key: file.get(key) for key in _FROM_WRAPPER})
    # Releases of transformers have kept the tie in either place. A stored head that differs undoes it later.
    usual_tie = not has_head and getattr(CONFIG_MAPPING[file["model_type"]], _TIE)
    return keys | stated_keys({_TIE: text.get(_TIE) or file.get(_TIE, usual_tie)})
