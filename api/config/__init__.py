"""An engine's settings, from arguments, flags, YAML and the model's own files."""
