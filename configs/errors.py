"""Errors that are shown as one message, with no traceback."""


class OctavoError(Exception):
    """A bad flag, checkpoint or machine."""


class RequestError(OctavoError, ValueError):
    """A bad request. It harms no other."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ServerError(OctavoError):
    """A request that cannot be served, for another reason than its fields."""

    def __init__(self, message: str, status: int = 500, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
