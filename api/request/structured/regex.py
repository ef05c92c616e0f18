r"""Makes `\d`, `\w` and `\s` ASCII. In llguidance they take in every script."""

import re

_PIECE = re.compile(r"\\.|\[:\^?[a-z]+:\]|\[\^?\]?|.", re.DOTALL)
_ASCII = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t\n\x0B\x0C\r\x20"}
_UNICODE_FLAG = re.compile(r"(?<!\\)\(\?[a-zA-Z]*u")


def with_ascii_classes(regex: str, letters: str = "dws") -> str:
    r"""What then matches does so whether the classes are read as ASCII or as Unicode.

    So `\D` and `[^\d]` stay as they are, without any script's digits. But beside `\d` they become
    its exact complement, since `[\s\S]` must still match everything. `(?u)` changes nothing.
    """
    if "\\" not in regex or _UNICODE_FLAG.search(regex):
        return regex
    pieces = _PIECE.findall(regex)
    classes: dict[int, bool] = {}  # whether each class's characters are wanted, by its place
    negated = [False]  # for each open bracket
    for at, piece in enumerate(pieces):
        if piece[0] == "[" and not piece.startswith("[:"):
            negated.append(negated[-1] != piece.startswith("[^"))
        elif piece == "]" and len(negated) > 1:
            negated.pop()
        elif piece[0] == "\\" and piece[1:] and piece[1].lower() in letters:
            classes[at] = piece[1].islower() != negated[-1]
    wanted = {pieces[at][1].lower() for at, positive in classes.items() if positive}
    for at in classes:
        if (letter := pieces[at][1]).lower() in wanted:
            pieces[at] = f"[{'^' * letter.isupper()}{_ASCII[letter.lower()]}]"
    return "".join(pieces)
