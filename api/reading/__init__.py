"""Reads an answer's structure: its reasoning, content and tool calls, and where it stops."""

from lockstep.api.reading.events import CallPiece, Thought
from lockstep.api.reading.message import Message, end_of_prompt, read_message, readings_of_version_1
from lockstep.api.reading.rules import VERSION_1, Reading
from lockstep.api.reading.structure import Structure, structure_of

__all__ = [
    "VERSION_1",
    "CallPiece",
    "Message",
    "Reading",
    "Structure",
    "Thought",
    "end_of_prompt",
    "read_message",
    "readings_of_version_1",
    "structure_of",
]
