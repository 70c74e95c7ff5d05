"""The vLLM plugin. All but `pages` needs vLLM."""
