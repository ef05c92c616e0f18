"""A request's way through an engine, from its checked inputs to its outputs."""
