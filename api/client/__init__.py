"""Measures any OpenAI-compatible server from outside: whether it drifts, and its speed."""
