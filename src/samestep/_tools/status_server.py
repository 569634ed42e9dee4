"""A process that serves a job's status page and metrics, and changes nothing.

Like `status` and `report`, it asks the coordinator and reads the event log. When its standard input closes,
it sends each open page the job's last state, and exits.
"""

import dataclasses
import gzip
import json
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from samestep import _logging
from samestep._coordinator.client import ask
from samestep._protocol.clock import AskClock, ClockReading
from samestep._protocol.errors import SamestepError, UsageError
from samestep._rundir.event_log import EventReader
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report import metrics
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.observation import observe, observe_lock
from samestep._tools.report.page import render_report
from samestep._tools.report.summary import build_report
from samestep._transport.addresses import is_loopback

_log = logging.getLogger(__name__)

_FRESH_S = 1.0  # however many requests come, the coordinator is asked no more often
_MOST_CONNECTIONS = 64
_MOST_WAITING = 32  # requests for the last page
_WAIT_S = 25.0  # for each of them, which is less than a proxy allows
_BETWEEN_WAITS_S = 0.5  # the time that a page may take to send its next one
_LAST_PAGE_S = 4.0


class RunViews:
    """Renders the body for each route. The request threads share it, and a body is reused until the next refresh."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._reader = EventReader(run.log, thins_progress=True)
        self._history = RunHistory(run.path.name)
        self._clocks: ClockReading | None = None
        self._is_closing = False
        self._lock = threading.Lock()
        self._refreshed_at = float("-inf")
        self._cache: dict[tuple[str, ReportInputs], bytes] = {}
        self.views: dict[str, tuple[str, Callable[[ReportInputs], bytes]]] = {
            "/": ("text/html; charset=utf-8", self._page),
            "/metrics": (metrics.CONTENT_TYPE, self._metrics),
            "/report.json": ("application/json", lambda inputs: json.dumps(self._report(inputs)).encode()),
        }

    def view(self, path: str, inputs: ReportInputs) -> bytes:
        with self._lock:
            if time.monotonic() - self._refreshed_at > _FRESH_S:
                self._refresh()
            if (path, inputs) not in self._cache:
                self._cache[path, inputs] = self.views[path][1](inputs)
            return self._cache[path, inputs]

    def on_closing(self) -> None:
        with self._lock:
            self._is_closing = True
            self._refreshed_at = float("-inf")

    def _refresh(self) -> None:
        observation = observe(self._run)
        if self._is_closing and not observation.has_ended:
            observation = observe_lock(self._run)  # this node leaves a job that may go on, so its answer is out of date
        self._history.on_observed(observation)
        self._clocks = None
        if observation.answer:
            with suppress(SamestepError):
                clocks = ask(self._run, AskClock())
                self._clocks = clocks if isinstance(clocks, ClockReading) else None
        self._history.read_from(self._reader, is_growing=True)
        self._refreshed_at = time.monotonic()
        self._cache = {}

    def _report(self, inputs: ReportInputs) -> dict[str, Any]:
        return build_report([self._history], inputs)

    def _page(self, inputs: ReportInputs) -> bytes:
        return render_report(self._report(inputs), [self._history], is_live=True).encode()

    def _metrics(self, _: ReportInputs) -> bytes:
        return metrics.render_metrics(self._history, self._clocks)


class LastPageRequests:
    """An open page keeps a request waiting, which is answered when the job ends. It would else only find us gone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting = 0
        self._expected_until = float("-inf")  # a page has been served or has waited in vain, and is about to ask
        self._is_closing = False

    def expect_one(self) -> None:
        self._expected_until = time.monotonic() + _BETWEEN_WAITS_S

    @contextmanager
    def wait(self) -> Iterator[bool]:
        """Gives whether the server is closing. It stays until the block is left."""
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(lambda: self._is_closing, _WAIT_S if self._waiting <= _MOST_WAITING else 0)
        try:
            yield self._is_closing
        finally:
            self.expect_one()
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()

    def await_latecomers(self) -> None:
        time.sleep(max(0.0, self._expected_until - time.monotonic()))

    def answer_all(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting)


def _read_inputs(query: str) -> ReportInputs:
    """The flags of `samestep report`, as plain numbers."""
    fields = {field.name.removesuffix("_s").replace("_", "-"): field.name for field in dataclasses.fields(ReportInputs)}
    values = {}
    for name, text in parse_qsl(query):
        if name in fields:
            value = float(text) if re.fullmatch(r"\d+(\.\d+)?(e\d+)?", text) else -1.0
            if not 0 <= value < 1e27 or (name == "peak-flops" and value < 1):
                raise UsageError(f"{name} must be a plain number, such as 2.5 or 4e6")
            values[fields[name]] = value
    return ReportInputs(**values)


class _RequestHandler(BaseHTTPRequestHandler):
    server: "StatusServer"
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        run_views = self.server.run_views
        host = re.sub(r":\d*$", "", self.headers.get("Host", "localhost")).strip("[]").lower()
        if self.server.is_private and not is_loopback(host):
            # Otherwise any web site could read it, by pointing a name of its own at 127.0.0.1.
            self.send_error(HTTPStatus.FORBIDDEN, explain="Ask for localhost, or give --status-page another address")
        elif path not in run_views.views:
            self.send_error(HTTPStatus.NOT_FOUND, explain=f"There are {', '.join(run_views.views)}")
        elif self.headers.get("Prefer") == "wait":
            with self.server.last_page_requests.wait() as is_closing:
                if is_closing:
                    self._send_view(path, query)
                else:
                    self.send_response(HTTPStatus.NO_CONTENT)
                    self.end_headers()
        else:
            self._send_view(path, query)
            if path == "/":
                self.server.last_page_requests.expect_one()

    do_HEAD = do_GET

    def _send_view(self, path: str, query: str) -> None:
        run_views = self.server.run_views
        try:
            body = run_views.view(path, _read_inputs(query))
        except UsageError as error:
            self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
        except (OSError, SamestepError) as error:
            _log.info("can't serve %s: %s", path, error)
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=f"The event log can't be read: {error}")
        else:
            self._send(run_views.views[path][0], body)

    def _send(self, content_type: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class StatusServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, run_views: RunViews) -> None:
        super().__init__(("", 0), _RequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.run_views = run_views
        self.last_page_requests = LastPageRequests()
        self.is_private = is_loopback(listener.getsockname()[0])

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() < _MOST_CONNECTIONS

    def send_last_pages(self) -> None:
        self.last_page_requests.await_latecomers()
        self.shutdown()
        self.socket.close()  # the next coordinator may want this port
        self.run_views.on_closing()
        self.last_page_requests.answer_all()


def main() -> None:
    _logging.configure()
    os.nice(10)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the page has yet to show the end
    server = StatusServer(socket.socket(fileno=int(sys.argv[1])), RunViews(RunDirectory(Path(sys.argv[2]))))
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    sys.stdin.read()
    closing = threading.Thread(target=server.send_last_pages, daemon=True)
    closing.start()
    closing.join(_LAST_PAGE_S)
    os._exit(0)


if __name__ == "__main__":
    main()
