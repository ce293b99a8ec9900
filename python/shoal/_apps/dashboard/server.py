"""HTTP on loopback: the page's files for anyone, and the run's data for who has the token."""

import hmac
import json
import re
import secrets
import socketserver
import sys
import traceback
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from shoal._errors import Error
from shoal._util.words import printable

from .query import BadQuery, Query
from .viewer import Viewer

# Any other name may be one that a web site has pointed at 127.0.0.1. A tunnel may change the port.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Allow": "GET, HEAD",
}


class DashboardServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, viewer: Viewer, port: int) -> None:
        self.viewer = viewer
        self.token = secrets.token_urlsafe(24)
        # Read once, so that no request's path ever reaches the file system.
        self.files = {
            f"/{path.name}": (_TYPES[path.suffix], path.read_bytes())
            for path in Path(__file__).with_name("static").iterdir()
            if path.suffix in _TYPES
        }
        self.files["/"] = self.files["/index.html"]
        super().__init__(("127.0.0.1", port), _Handler)
        self.port = self.server_address[1]

    @property
    def url(self) -> str:
        """A browser sends a fragment to nobody."""
        return f"http://127.0.0.1:{self.port}/#{self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            _print_traceback()


class _Handler(BaseHTTPRequestHandler):
    server: DashboardServer
    protocol_version = "HTTP/1.1"
    timeout = 120
    disable_nagle_algorithm = True

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0]):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the dashboard as 127.0.0.1 or localhost.")
        elif self.command not in ("GET", "HEAD"):
            self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, "The dashboard is read-only.")
        else:
            return True
        return False

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if path in self.server.files:
            self._send(HTTPStatus.OK, *self.server.files[path])
        elif path != "/data":
            self.send_error(HTTPStatus.NOT_FOUND, "There is no such page.")
        elif not hmac.compare_digest(given, f"Bearer {self.server.token}".encode()):
            advice = "Open the whole address that `shoal dashboard` printed, with the part after the #."
            self.send_error(HTTPStatus.UNAUTHORIZED, f"The token is missing or wrong. {advice}")
        else:
            self._send_data(query)

    do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.close_connection = True  # a body may follow, unread
        self._send_json(code, {"error": message or HTTPStatus(code).phrase})

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send_data(self, query: str) -> None:
        try:
            answer = self.server.viewer.answer(Query.parse(query))
        except BadQuery as error:
            self.send_error(HTTPStatus.BAD_REQUEST, str(error))
        except (Error, OSError) as error:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, f"The run cannot be read: {error}")
        except Exception as error:
            _print_traceback()
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, f"The run's records may be damaged: {error!r}")
        else:
            self._send_json(HTTPStatus.OK, answer)

    def _send_json(self, code: int, value: object) -> None:
        self._send(code, "application/json", json.dumps(value, separators=(",", ":")).encode())

    def _send(self, code: int, kind: str, body: bytes) -> None:
        self.send_response_only(code)
        about = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | about).items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _print_traceback() -> None:
    print(*map(printable, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
