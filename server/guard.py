"""Decides who may reach the routes. Plain ASGI, so that routes still see a client hang up."""

import contextlib
import hashlib
import hmac
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..configs.errors import ServerError
from ..configs.server import ServerSettings
from .failures import error_response


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


class Guard:
    """Gives each request an id, a tenant for its key, and a stack for what it holds until its response is sent."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, keys: Sequence[str], loopback: bool) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._public = {"/", "/health", *(["/metrics"] if settings.public_metrics else [])}
        self._origins = settings.allowed_origins
        self._own_name = settings.host.lower()
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given if re.fullmatch(rb"[\w.:-]{1,128}", given) else secrets.token_hex(16).encode()

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            return send(message)

        try:
            tenant = self._tenant(headers, scope["path"]) if self._digests else self._refuse_other_sites(headers)
        except ServerError as error:
            return await error_response(error)(scope, receive, send_with_id)
        with contextlib.ExitStack() as held:
            scope["state"] = {"tenant": tenant, "id": request_id.decode(), "held": held}
            return await self._app(scope, receive, send_with_id)

    def _tenant(self, headers: dict[bytes, bytes], path: str) -> str:
        if path in self._public:
            return ""
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        # Digests have one length and all are compared, so the time tells nothing about any key.
        digest = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if scheme.lower() != b"bearer" or not any(matches):
            message = "Incorrect API key provided. Send it as `Authorization: Bearer KEY`."
            raise ServerError(message, 401, "invalid_api_key")
        return f"key {matches.index(True)}"

    def _refuse_other_sites(self, headers: dict[bytes, bytes]) -> str:
        """With no key, any web page could post here, or read replies by pointing its name at loopback."""
        host, origin = (headers.get(name, b"").decode("latin-1") for name in (b"host", b"origin"))
        name = re.sub(r":\d*$", "", host).lower()
        if self._loopback and name not in ("", "0.0.0.0", self._own_name) and not is_loopback(name):
            raise ServerError("A server with no key answers only to localhost. Start it with --api-key.", 403)
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & set(self._origins):
            raise ServerError("Pages of other sites may not call this server. See --allowed-origins.", 403)
        return ""
