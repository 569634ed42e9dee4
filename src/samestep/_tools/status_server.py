"""Serves the page and the metrics, and changes nothing. It learns what `status` and `report` would."""

import dataclasses
import gzip
import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock, Reading
from samestep._protocol.errors import SamestepError, UsageError
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report import metrics
from samestep._tools.report.cost_estimate import Givens
from samestep._tools.report.history import RunHistory
from samestep._tools.report.page import render_report
from samestep._tools.report.summary import add_up
from samestep._tools.report.timesheet import draw_up
from samestep._transport.addresses import is_loopback

_FRESH_S = 1.0  # however many look, the coordinator is asked no more often
_MOST_VISITORS = 64


class Lookout:
    def __init__(self, run: RunDirectory) -> None:
        self._run, self._reader, self._story = run, EventReader(run.log), RunHistory(run.path.name)
        self._status: m.Status | None = None
        self._clocks: Reading | None = None
        self._stalled_until: float | None = None
        self._lock = threading.Lock()
        self._looked_at = float("-inf")
        self._made: dict[tuple[str, Givens], bytes] = {}
        self.views: dict[str, tuple[str, Callable[[Givens], bytes]]] = {
            "/": ("text/html; charset=utf-8", self._page),
            "/metrics": (metrics.CONTENT_TYPE, self._metrics),
            "/report.json": ("application/json", lambda givens: json.dumps(self._report(givens)).encode()),
        }

    def view(self, path: str, givens: Givens) -> bytes:
        with self._lock:
            if time.monotonic() - self._looked_at > _FRESH_S:
                self._look()
            if (path, givens) not in self._made:
                self._made[path, givens] = self.views[path][1](givens)
            return self._made[path, givens]

    def _look(self) -> None:
        self._status = self._clocks = None
        with suppress(SamestepError):
            status, clocks = ask(self._run, m.AskStatus()), ask(self._run, AskClock())
            self._status = status if isinstance(status, m.Status) else None
            self._clocks = clocks if isinstance(clocks, Reading) else None
        now = self._clocks.time_ns / 1e9 if self._clocks else time.time()  # on the log's time base
        is_paused = self._status and self._status.state in ("starting", "recovering", "waiting")
        self._stalled_until = now if is_paused else None
        self._story.extend(self._reader.read(is_growing=True))
        self._story.torn_lines = self._reader.torn_lines
        self._looked_at, self._made = time.monotonic(), {}

    def _report(self, givens: Givens) -> dict[str, Any]:
        return add_up([self._story], givens, self._stalled_until)

    def _page(self, givens: Givens) -> bytes:
        return render_report(self._report(givens), [self._story], self._status, is_live=True).encode()

    def _metrics(self, _: Givens) -> bytes:
        sheet = draw_up(self._story, self._stalled_until)
        return metrics.render_metrics(self._story, sheet, self._status, self._clocks)


def _read_givens(query: str) -> Givens:
    """The flags of `samestep report`, as plain numbers."""
    fields = {field.name.removesuffix("_s").replace("_", "-"): field.name for field in dataclasses.fields(Givens)}
    values = {}
    for name, text in parse_qsl(query):
        if name in fields:
            values[fields[name]] = value = float(text) if re.fullmatch(r"\d+(\.\d+)?(e\d+)?", text) else -1.0
            if not 0 <= value < 1e27 or (name == "peak-flops" and value < 1):
                raise UsageError(f"{name} must be a plain number, such as 2.5 or 4e6")
    return Givens(**values)


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    timeout = 10

    def do_GET(self) -> None:
        (path, _, query), lookout = self.path.partition("?"), self.server.lookout
        host = re.sub(r":\d*$", "", self.headers.get("Host", "localhost")).strip("[]").lower()
        if self.server.is_private and not is_loopback(host):
            # Or any web site could read it, by pointing a name of its own at 127.0.0.1.
            self.send_error(HTTPStatus.FORBIDDEN, explain="Ask for localhost, or give --status-page another address")
        elif path not in lookout.views:
            self.send_error(HTTPStatus.NOT_FOUND, explain=f"There are {', '.join(lookout.views)}")
        else:
            try:
                body = lookout.view(path, _read_givens(query))
            except UsageError as error:
                self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
            except (OSError, SamestepError) as error:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=f"The event log can't be read: {error}")
            else:
                self._send(lookout.views[path][0], body)

    do_HEAD = do_GET

    def _send(self, content_type: str, body: bytes) -> None:
        headers = {"Content-Type": content_type, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        self.send_response(HTTPStatus.OK)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, lookout: Lookout) -> None:
        super().__init__(("", 0), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.lookout, self.is_private = listener, lookout, is_loopback(listener.getsockname()[0])

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() < _MOST_VISITORS


def main() -> None:
    os.nice(10)
    server = Server(socket.socket(fileno=int(sys.argv[1])), Lookout(RunDirectory(Path(sys.argv[2]))))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
