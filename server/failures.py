"""Errors in OpenAI's shape."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ..configs.errors import OctavoError, ServerError
from .responses import encode

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
NO_ROUTE = "There is no such route. /openapi.json lists them, such as /v1/chat/completions and /v1/completions."
HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def error_response(error: OctavoError) -> Response:
    status = getattr(error, "status", 400)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    details = {"type": kind, "param": getattr(error, "param", None), "code": getattr(error, "code", None)}
    body = encode({"error": {"message": str(error), **details}})
    return Response(body, status, HEADERS.get(status), "application/json")


def hang_up() -> ServerError:
    return ServerError("The client hung up.", 499)


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(
            ServerError(NO_ROUTE if error.status_code == 404 else error.detail, error.status_code)
        )
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        error = hang_up()
    return error_response(error if isinstance(error, OctavoError) else ServerError("The server failed."))
