"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from lockstep.api.outputs import RequestOutput
from lockstep.scheduler.messages import FailureCode

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_STATUSES: dict[FailureCode, int] = {
    "nothing_to_draw": 400,
    "grammar": 400,
    "cache_too_small": 400,
    "overflow": 500,
    "crashed_ranks": 500,
}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class ApiError(ValueError):
    """A request that cannot be answered. `param` is the field at fault."""

    failure: FailureCode | None = None  # if the engine took it, and then failed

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


def check_result(result: RequestOutput) -> None:
    """Raises the `ApiError` of a result that failed or was aborted."""
    if result.error:
        status = _STATUSES[result.error_code] if result.error_code else 500
        error = ApiError(result.error, status=status, code="generation_failed")
        error.failure = result.error_code
        raise error
    if any(output.finish_reason == "abort" for output in result.outputs):
        raise ApiError("the request was aborted before its end", status=503, code="aborted")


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
    first = message[:1] if message.startswith("Lockstep") else message[:1].lower()
    return ApiError(f"{param or 'the body'}: {first}{message[1:300]}", param or None)
