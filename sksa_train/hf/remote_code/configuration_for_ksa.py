"""The config class of an export for KSA's runtime, under a type that stock Qwen3 code does not take for its own."""

import transformers


# transformers pairs a config with a model by the class's name, and the runtime's models ask for this one.
class Qwen3Config(transformers.Qwen3Config):
    model_type = "ksa"
