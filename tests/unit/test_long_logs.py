"""An event log of any length costs a new coordinator the same, and gives the figures that all of its lines give."""

import json
from functools import reduce
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from benchmarks.age import DAY_S, old_log_parts, rewrite, write_old_log
from samestep._cli.main import _dispatch
from samestep._protocol import events as e
from samestep._protocol.errors import SamestepError
from samestep._protocol.exactness import ExactnessRecord
from samestep._protocol.settings import History
from samestep._rundir import event_log
from samestep._rundir.compact_writer import CompactEventWriter
from samestep._rundir.event_log import EventReader, EventWriter
from samestep._rundir.log_summary import TAIL_BYTES, fold_history
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.metrics import render_metrics
from samestep._tools.report.summary import build_report
from samestep._tools.status_server import RunViews
from tests.harness import ROOT
from tests.report.logs import BEGAN_AT, incident

INCIDENTS = 12


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    return write_old_log(tmp_path_factory.mktemp("old") / "run", DAY_S, INCIDENTS)


def copy_of(run, folder, change=bytes):
    folder.mkdir(exist_ok=True)
    (folder / "events.jsonl").write_bytes(change(run.log.read_bytes()))
    return RunDirectory(folder)


def figures(events):
    history = RunHistory("run", events)
    return build_report([history], ReportInputs()), render_metrics(history)


def bytes_read_by(action):
    def so_far():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = so_far()
    result = action()
    return so_far() - before, result


def test_a_new_coordinator_and_a_new_node_read_only_the_end_of_an_old_log(old_run):
    inexact = ExactnessRecord(inexact=("it is known from the lease",))

    def take_over():
        old_run.claim(is_shared=True)
        return old_run.has_events(), old_run.history(known=History(5, INCIDENTS, inexact))

    read_bytes, found = bytes_read_by(take_over)
    old_run.lock.unlink()
    assert found == (True, History(DAY_S, INCIDENTS, inexact))
    assert read_bytes < 3 * TAIL_BYTES < old_run.log.stat().st_size / 5


def test_an_old_log_is_read_whole_once_and_never_again(old_run, tmp_path):
    first_line = b'{"event":"inexact","time":1.0,"incident":0,"text":"long ago"}\n'
    run = copy_of(old_run, tmp_path, lambda data: first_line + data)
    history = run.history()
    assert history == History(DAY_S, INCIDENTS, ExactnessRecord(inexact=("long ago",)))
    writer = CompactEventWriter(run.log, history)
    for _ in range(40):
        read_bytes, found = bytes_read_by(run.history)
        assert (found, read_bytes < 1.1 * TAIL_BYTES) == (history, True)
        writer.append(e.Notice("x" * 19_000))
    writer.append(e.RunEnded("finished", 0, DAY_S))
    with pytest.raises(SamestepError, match="has finished"):
        run.claim(is_shared=True)


def test_a_report_has_what_only_the_lease_knew_of_the_result(old_run, tmp_path):
    run = copy_of(old_run, tmp_path)
    known = History(exactness=ExactnessRecord(inexact=("from the lease",)))
    CompactEventWriter(run.log, run.history(known)).close()
    assert figures(EventReader(run.log, thins_progress=True).read())[0]["inexact"] == ["from the lease"]


def test_a_summary_of_a_newer_format_is_refused(tmp_path):
    run = RunDirectory(tmp_path)
    EventWriter(run.log).append(e.LogSummary(2, 0, 0, ExactnessRecord()))
    with pytest.raises(SamestepError, match="newer samestep"):
        run.history()


@pytest.mark.parametrize("way", ["status", "report", "--json", "--html", "/", "/metrics"])
def test_few_lines_of_an_old_log_are_parsed(way, old_run, tmp_path, monkeypatch, capsys):
    parsed = []
    parse = EventReader._parse_line
    monkeypatch.setattr(EventReader, "_parse_line", lambda self, line: parsed.append(line) or parse(self, line))
    if way.startswith("/"):
        assert RunViews(old_run).view(way, ReportInputs())
    else:
        arguments = {"--json": ["report", way], "--html": ["report", way, str(tmp_path / "page")]}.get(way, [way])
        assert _dispatch([*arguments, str(old_run.path)]) == 0
    assert 1000 < len(parsed) < 6000
    if way == "--json":
        assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(figures(old_run.events())[0]))


def _tear(data):
    lines = data.splitlines(keepends=True)
    lines[3000] = lines[3000][:30] + b"\n"
    lines[5000] = lines[5000][:24] + bytes(10) + lines[5000][34:]
    return b"".join(lines)[:-9]


def _set_the_clock_back(data):
    return data + b"".join(b'{"event":"progress","step":9000,"time":%d.5}\n' % (BEGAN_AT - 5000 + n) for n in range(99))


CHANGES = {
    "as written": bytes,
    "torn": _tear,
    "clock set back": _set_the_clock_back,
    "CRLF and BOM": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "spaces": lambda data: data.replace(b'":', b'": '),
    "empty lines": lambda data: data.replace(b"0}\n", b"0}\n\n"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_thinning_changes_no_figure(change, tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "_THINNED_FROM_BYTES", 0)
    monkeypatch.setattr(event_log, "_THINNED_PROGRESS_EVENTS", 100)
    log = tmp_path / "events.jsonl"
    log.write_bytes(CHANGES[change](b"".join(old_log_parts(8000, 5, ended_at=BEGAN_AT))))
    whole = EventReader(log)
    thinned = EventReader(log, thins_progress=True)
    events = list(whole.read())
    fewer = list(thinned.read())
    assert figures(fewer) == figures(events)
    assert thinned.torn_lines == whole.torn_lines == (3 if change == "torn" else 0)
    assert len(fewer) < len(events) / 2


def test_a_new_log_is_forty_times_smaller_and_has_the_same_figures(old_run, tmp_path):
    run = rewrite(old_run, tmp_path / "run")
    assert run.log.stat().st_size < old_run.log.stat().st_size / 40
    assert figures(run.events()) == figures(old_run.events())


SECONDS = st.floats(0, 100)
OTHER_EVENTS = st.one_of(
    st.just(e.RunStarted(1, (), 2)),
    st.just(e.Notice("x" * 50_000)),
    st.builds(incident, st.integers(1, 50), st.just([0]), st.integers(0, 50), SECONDS, lost=st.integers(0, 5)),
    st.builds(e.RunEnded, st.just("failed"), st.just(1), st.integers(0, 50)),
    st.builds(e.Stall, st.just(1), SECONDS, st.booleans()),
    st.just("the coordinator is killed"),
)


@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 40) | OTHER_EVENTS), max_size=25))
@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
def test_whenever_a_coordinator_is_killed_its_log_is_as_good_as_one_with_every_event(tmp_path_factory, script):
    """A number stands for so many seconds of progress."""
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    writer = CompactEventWriter(run.log, History())
    follower = EventReader(run.log)
    followed = []
    events = []
    at = BEGAN_AT
    for gap_s, entry in script:
        at += gap_s
        if isinstance(entry, str):
            writer.close()
            writer = CompactEventWriter(run.log, run.history())
            continue
        for event in [e.Progress(len(events) + n) for n in range(entry)] if isinstance(entry, int) else [entry]:
            at += 1
            events.append(structs.replace(event, time=at))
            writer.append(events[-1])
        followed += follower.read(is_growing=True)
    writer.close()
    assert figures(run.events()) == figures(followed) == figures(events)
    assert run.history() == reduce(fold_history, events, History())


def test_the_sample_with_a_summary_and_its_latest_progress():
    run = RunDirectory(ROOT / "tests" / "samples" / "run-1-compact")
    assert [type(event) for event in run.events()].count(e.LogSummary) == 1
    assert run.history() == History(steps=300, incidents=2)
    assert figures(run.events())[0]["steps"] == 300
