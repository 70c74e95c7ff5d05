"""One file for each family of models: how its `config.json` is read and written, and how it names its tensors."""
