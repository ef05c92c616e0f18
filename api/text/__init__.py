"""Between text and tokens: tokenizers, chat templates and the detokeniser."""
