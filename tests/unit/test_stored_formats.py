"""What released versions stored must open whole. The samples are never regenerated: add one for each new format."""

import json
import shutil

import pytest

from samestep._protocol.errors import SamestepError
from samestep._protocol.events import Notice
from samestep._rundir.event_log import EventReader, EventWriter, read_events
from samestep._rundir.run_directory import RunDirectory
from samestep._rundir.worker_output import read_lines
from samestep._tools.report.summary import summarize
from tests.harness import ROOT, Job, samestep

SAMPLE = ROOT / "tests" / "samples" / "run-1"


def test_the_format_1_log_gives_its_report():
    assert len(read_events(SAMPLE / "events.jsonl")) == len((SAMPLE / "events.jsonl").read_text().splitlines())
    report = json.loads(samestep("report", SAMPLE, "--json").stdout)
    assert (report["steps"], report["steps_lost"], report["no_loss_share"]) == (7, 0, 1.0)
    assert 0 < report["goodput"] < 1
    assert [(i["kind"], i["cause"], i["ranks"], i["step"], i["recovery"]) for i in report["incidents"]] == [
        ("unplanned", "killed by SIGKILL", [1], 3, "live"),
        ("planned", "stopped by SIGTERM", [], 7, "disk"),
    ]


def test_the_format_1_log_of_several_nodes_keeps_its_faults_and_lines():
    run = RunDirectory(SAMPLE.with_name("run-1-nodes"))
    assert len(run.events()) == len(run.log.read_text().splitlines())
    causes = [incident["first_cause"] for incident in summarize(run.events())["incidents"]]
    assert [(cause["rank"], cause["is_certain"]) for cause in causes[:2]] == [(1, True), (2, True)]
    assert len(list(read_lines(run))) == 144


def test_the_format_1_checkpoint_resumes(oracle, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    job = Job(tmp_path, "count.py", ranks=2).wait()
    assert "resumed from the checkpoint of step 7" in job.console
    assert job.final() == oracle("count.py", ranks=2).final()


def test_a_log_cut_anywhere_stays_readable_and_appendable(tmp_path):
    data = (SAMPLE / "events.jsonl").read_bytes()
    whole = read_events(SAMPLE / "events.jsonl")
    log = tmp_path / "log"
    for size in range(len(data)):
        log.write_bytes(data[:size])
        writer = EventWriter(log)
        writer.append(Notice("after the crash"))
        writer.close()
        *kept, last = read_events(log)
        assert kept == whole[: data[: size + 1].count(b"\n")]
        assert last.text == "after the crash"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_growing_log_gives_each_event_once(encoding, tmp_path):
    texts = ["plain", "caf\u00e9 \u2028 \u010a \U0001f600", "last"]
    lines = [json.dumps({"event": "notice", "text": text}, ensure_ascii=False) + "\r\n" for text in texts]
    data = ("\ufeff" + "".join(lines)).encode(encoding)
    log = tmp_path / "log"
    reader = EventReader(log)
    events = []
    for size in range(len(data) + 1):
        log.write_bytes(data[:size])
        events += reader.read(is_growing=True)
    assert [event.text for event in events] == texts
    assert not reader.torn_lines
    assert read_events(log) == events


def test_an_unfinished_line_is_read_from_the_file_again(tmp_path):
    line = b'{"event":"notice","text":"late"}\n'
    log = tmp_path / "log"
    log.write_bytes(bytes(len(line)))
    reader = EventReader(log)
    assert not list(reader.read(is_growing=True))
    log.write_bytes(line)
    assert [event.text for event in reader.read(is_growing=True)] == ["late"]


def test_a_newer_log_is_refused_by_name(tmp_path):
    (tmp_path / "log").write_text('{"event":"started","format":2,"command":[],"world_size":1}\n')
    with pytest.raises(SamestepError, match="newer samestep"):
        read_events(tmp_path / "log")
