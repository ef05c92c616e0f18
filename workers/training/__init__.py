"""A rank inside a trainer's process, which computes a transformers model's logits."""
