"""From text and conversations to tokens: tokenizers and chat templates."""
