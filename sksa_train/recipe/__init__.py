"""What a recipe may say, and reading one from YAML and overrides."""
