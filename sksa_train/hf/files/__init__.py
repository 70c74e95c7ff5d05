"""The files of a Hugging Face folder: finding them, and the forms that tensors have in them."""
