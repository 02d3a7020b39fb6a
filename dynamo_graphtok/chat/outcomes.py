"""The two ways in which a request leaves the preprocessor without being routed."""


class HandOver(Exception):
    """This request needs stock Dynamo. `reason` is a key of the frontend's `REASONS`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class Refusal(Exception):
    """The client gets this status and message. The message may quote the prompt, so it is never logged.

    `code` and `param` are those of OpenAI's error object.
    """

    def __init__(
        self,
        status: int,
        message: str,
        details: dict[str, object] | None = None,
        *,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(status)
        self.status, self.message, self.details = status, message, details
        self.code, self.param = code, param
