"""Text to token ids, and token ids to bytes."""

import json
import re
from pathlib import Path
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def get_tokenizer(*arguments: Any, **options: Any) -> Any:
    from lockstep.api.text import tokenizer_files

    return tokenizer_files.get_tokenizer(*arguments, **options)


def byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others for characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


def check_text(text: str, what: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} has a lone surrogate at character {error.start}, so it is not Unicode text"
        ) from None


class TooLongError(ValueError):
    def __init__(self, tokens: str, max_length: int) -> None:
        super().__init__(
            f"the prompt has {tokens} tokens, and max_model_len is {max_length}, "
            "which must leave room for at least one more"
        )


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, hf: Any, digest: str = "", folder: Path | None = None) -> None:
        self.hf, self.digest, self.folder = hf, digest, folder
        added = hf.added_tokens_decoder
        self.size: int = max(len(hf), max(added, default=0) + 1)
        self.special_ids = frozenset([*hf.all_special_ids, *(i for i in added if added[i].special)])
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}
        self._texts: dict[int, str] = {}
        decoder = getattr(getattr(hf, "backend_tokenizer", None), "decoder", None)
        steps = json.loads(decoder.__getstate__()) if decoder else {}
        kinds = {step.get("type") for step in (steps, *steps.get("decoders", ()))}
        self._alphabet = byte_level_alphabet() if "ByteLevel" in kinds else None

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """All at once. long_text.py is for a text that may be very long."""
        check_text(text, "the prompt")
        return list(self.hf.encode(text, add_special_tokens=special_tokens, verbose=False))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def token_text(self, token: int) -> str:
        if (known := self._texts.get(token)) is None:
            known = self._texts[token] = self.token_bytes(token).decode(errors="replace")
        return known

    def _spell(self, token: int) -> bytes:
        piece = self.hf.convert_ids_to_tokens(token) if token < self.size else None
        if piece is None:
            return b""
        if self._alphabet and all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # After a letter, since a decoder drops the space at the start of a text.
        return str(self.hf.convert_tokens_to_string(["a", piece]))[1:].encode()
