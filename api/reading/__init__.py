"""Reads an answer's structure: its reasoning, content and tool calls, and where it stops."""

from lockstep.api.reading.plan import VERSION_1, Reading

__all__ = ["VERSION_1", "Reading"]
