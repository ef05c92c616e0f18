"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class ApiError(ValueError):
    """A request that cannot be answered. `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(_printable(message))
        self.param = param and _printable(param[:200])
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def invalid(error: ValidationError, body: Any) -> ApiError:
    """The first fault. Of a union's alternatives, the one that fitted furthest explains it."""

    def path(location: tuple[int | str, ...], missing: bool) -> list[int | str]:
        steps, value = [], body  # pydantic's locations also name the alternatives.
        for step in location:
            keys = range(len(value)) if isinstance(value, list) else value
            if isinstance(keys, range | dict) and step in keys:
                steps.append(step)
                value = value[step]
        return [*steps, location[-1]] if missing else steps

    faults = [
        (path(fault["loc"], fault["type"] == "missing"), fault["msg"])
        for fault in error.errors(include_url=False, include_input=False, include_context=False)
    ]
    field = faults[0][0][:1]
    steps, message = max((f for f in faults if f[0][:1] == field), key=lambda f: len(f[0]))
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s:.60}" for s in steps).lstrip(".")
    message = message.removeprefix("Value error, ")
    return ApiError(f"{param or 'the body'}: {message[:1].lower()}{message[1:300]}", param or None)
