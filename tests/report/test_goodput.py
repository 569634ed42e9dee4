"""The calculator against published figures, and traces as people save them."""

import json
from functools import partial

import pytest

from samestep._protocol import events as e
from samestep._protocol.errors import SamestepError, UsageError
from samestep._tools.goodput.replay import NodeOutage, Trace
from samestep._tools.goodput.traces import read_trace
from tests.report.calculator import ask, shares
from tests.report.logs import by_hand, write_log

PUBLISHED = "--gpus 5184 --job-gpus 4096 --blast-radius 64 --checkpoint-interval 60m --failover 5m --price 4 "
GOOD = PUBLISHED + "--gpu-mtbf 25000h --detect 15m --repair 15m --init 10m "
POOR = PUBLISHED + "--gpu-mtbf 15000h --repair 60m --init 15m "


@pytest.fixture
def goodput(command):
    return partial(ask, command)


@pytest.mark.parametrize(
    ("flags", "strategy", "share", "cost"),
    [
        (GOOD + "--spares 32", "migration", 0.0614, 917_088),
        (GOOD, "checkpointless", 0.1053, 1_571_424),
        (POOR + "--detect 0", "hot_restart", 0.2091, 3_121_349),
        (POOR + "--detect 1h", "hot_restart", 0.4821, 7_198_212),
        (GOOD, "hot_restart", 0.1508, 2_251_830),
        (GOOD, "cold_restart", 0.1911, 2_853_804),
    ],
)
def test_the_published_costs(flags, strategy, share, cost, goodput, command):
    assert goodput(flags)["strategies"][strategy] == {"share": share, "monthly_cost": cost, "never_finishes": False}
    assert f"{share:.2%} ${cost:,}" in " ".join(command("goodput", *flags.split()).split())


@pytest.mark.parametrize(("gpus", "chance"), [(256, "19%"), (1024, "57%")])
def test_the_published_chances(gpus, chance, command):
    shown = command("goodput", "--gpus", gpus, "--annual-failure-rate", "1%")
    assert f"Chance of a failure {chance} within a run of 30 days" in " ".join(shown.split())


def test_three_ways_to_say_how_often(goodput):
    rates = ("--gpu-mtbf 87,600h", "--job-mtbf 87.6h", "--annual-failure-rate 0.1", "--annual-failure-rate 10%")
    first, *others = (goodput(f"--gpus 2000 --job-gpus 1000 {rate}")["strategies"] for rate in rates)
    assert others == [first] * 3


def test_the_best_interval_and_the_spares(goodput):
    answer = goodput("--gpus 1000 --job-mtbf 8h --checkpoint-save 25s --repair 32h")
    assert answer["best_checkpoint_interval_s"] == 1200
    assert answer["spares_for_99_percent"] == 9 * 8  # a Poisson variable of mean 4 is at most 8 only 97.9% of the time
    assert goodput("--repair 0")["spares_for_99_percent"] == 0


def test_a_job_that_never_finishes(goodput, command):
    answer = goodput("--gpus 50000")
    assert answer["strategies"]["hot_restart"] == {"share": 1, "monthly_cost": 144_000_000, "never_finishes": True}
    assert not answer["strategies"]["migration"]["never_finishes"]
    assert "Hot restart never finishes" in " ".join(command("goodput", "--gpus", 50000).split())


def test_a_run_gives_its_measured_pause(goodput, tmp_path):
    answer = goodput("--from-run", write_log(tmp_path / "a", by_hand()))
    assert (answer["inputs"]["detect_s"], answer["inputs"]["failover_s"]) == (0.5, (9 + 30 + 50) / 2)
    assert shares(answer) == shares(goodput("--detect 0.5 --failover 44.5"))
    assert goodput("--detect 1m --from-run", tmp_path / "a")["inputs"]["detect_s"] == 60
    with pytest.raises(SamestepError, match="no pause to measure"):
        goodput("--from-run", write_log(tmp_path / "b", by_hand()[:5]))


def test_a_runs_report_and_the_calculator_cost_a_failure_alike(goodput, command, tmp_path):
    """One failure in a 2-GPU job, noticed after 3 s, which then waits 600 s for a spare and takes 7 s to go on."""
    phases_s = {"detect": 3, "start": 607}
    incident = e.Incident(1, "unplanned", "node lost", (1,), 1000, "live", 610, 0, phases_s, spare_wait_s=600)
    events = [(0, e.RunStarted(1, ("x.py",), 2)), (0, e.Progress(0)), (1000, e.Progress(1000)), (1610, incident)]
    run = write_log(tmp_path, [*events, (2000, e.RunEnded("finished", 0, 1390))])
    flags = "--init 50 --checkpoint-interval 400 --price 4"
    estimate = json.loads(command("report", run, "--json", *flags.split()))["restart_estimate"]
    assert (estimate["restart"]["time_s"], estimate["actual"]["time_s"]) == (3 + 600 + 50 + 200, 3 + 600 + 7)

    trace = tmp_path / "trace"
    trace.write_text("node,start_s,end_s\na,1000,1600\na,10000,10000\n")
    answer = goodput(f"--gpus 2 {flags} --trace", trace, "--from-run", run)
    assert (answer["inputs"]["detect_s"], answer["inputs"]["failover_s"]) == (3, 7)
    assert answer["strategies"]["hot_restart"]["share"] == estimate["restart"]["time_s"] / 10000
    assert answer["strategies"]["migration"]["share"] == estimate["actual"]["time_s"] / 10000


def test_a_job_that_gave_up_waiting_saved_nothing_and_measures_no_failover(goodput, command, tmp_path):
    incident = e.Incident(1, "unplanned", "node lost", (1,), 100, "disk", 60, 0, {"start": 60}, spare_wait_s=60)
    ended = e.RunEnded("failed", 75, 100, "no spare came", outcome="timed_out")
    events = [(0, e.RunStarted(1, ("x.py",), 2)), (0, e.Progress(0)), (100, e.Progress(100))]
    run = write_log(tmp_path, [*events, (160, incident), (160, ended)])
    estimate = json.loads(command("report", run, "--json"))["restart_estimate"]
    assert (estimate["incidents"], estimate["saved"]["time_s"]) == (0, 0)
    with pytest.raises(SamestepError, match="no pause to measure"):
        goodput("--from-run", run)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus -8", "--gpus: '-8' is negative"),
        ("--gpus 0", "--gpus: '0' is too small"),
        ("--gpus 5.184", "--gpus: can't read"),
        ("--gpus 1e99", "--gpus: '1e99' is too large"),
        ("--detect -5m", "--detect: '-5m' is negative"),
        ("--repair 1e999h", "--repair: .* too large"),
        ("--price inf", "--price: can't read"),
        ("--price 2,50", "--price: can't read"),
        ("--gpu-mtbf 0", "--gpu-mtbf: '0' is too small"),
        ("--annual-failure-rate 2", "--annual-failure-rate: '2' may mean 2% or 200%"),
        ("--gpu-mtbf 9h --job-mtbf 9h", "--job-mtbf: not allowed with argument --gpu-mtbf"),
        ("--gpus 8 --job-gpus 16", "--job-gpus 16 is larger than the cluster"),
        ("--gpus 16 --job-gpus 16 --spares 8", "--spares 8 do not fit"),
        ("--gpus 8 --spares 8", "--spares 8 leaves none"),
        ("--gpus 8 --blast-radius 64", "--blast-radius 64 is larger"),
    ],
)
def test_bad_values_are_refused_by_name(flags, cause, goodput):
    with pytest.raises(UsageError, match=cause):
        goodput(flags)


HOUR = 3600.0
CLEAN = Trace(
    [NodeOutage("a", 0, 2 * HOUR), NodeOutage("b", 48 * HOUR, None), NodeOutage("a", 288 * HOUR, 300 * HOUR)],
    300 * HOUR,
)
ISO = ["2025-03-01 09:30", "2025-03-01 11:30", "2025-03-03 09:30", "2025-03-13 09:30", "2025-03-13 21:30"]


def table(times=ISO, head="node,start,end"):
    return "{head}\na,{0},{1}\nb,{2},\na,{3},{4}\n".format(*times, head=head)


def events(kinds=("start", "end", "start", "start", "end")):
    days = zip("aabaa", (0, 2 / 24, 2, 12, 12.5), kinds, strict=True)
    return [{"node_id": n, "event_time": t, "event_type": f"fault_{kind}", "fault_type": {}} for n, t, kind in days]


SAVED = {
    "plain": table(),
    "semicolons": table().replace(",", ";"),
    "tabs": table().replace(",", "\t"),
    "a title": "Failures, by date\n\n,,\n" + table() + ",,\nTotal,3,\n",
    "a byte-order mark": "\ufeff" + table().replace("\n", "\r\n"),
    "UTF-16": table().encode("utf-16"),
    "unsorted": "\n".join(table().splitlines()[index] for index in (0, 3, 1, 2)),
    "other names": table(head=" Host Name , Failed At (UTC),Repaired At"),
    "day first": table(["1/3/25 9:30", "1/3/25 11:30", "3/3/25 9:30", "13/3/25 9:30", "13/3/25 21:30"]),
    "month first": table(["3/1/2025 9:30 AM", "3/1/2025 11:30", "3/3/2025 9:30", "3/13/2025 9:30", "3/13/25 9:30 PM"]),
    "mixed": table(["01.03.2025 09:30", '"Mar 1, 2025 12:30 CET"', "2025-03-03T09:30Z", "1741858200", "1741901400000"]),
    "zones": table([*ISO[:3], "2025-03-13T17:30+08:00", "2025-03-13 22:30 UTC+1"]),
    "a spreadsheet's days": "node;start;end\na;45717,5;45717,5833333333\nb;45719,5;\na;45729,5;45730\n",
    "thousands": 'node,start_min,end_min\na,0,120\nb,"2,880.0",\na,"17 280,0",300 h\n',
    "points for thousands": "node;start_min;end_min\na;0;120,0\nb;2.880;\na;17.280;18 000\n",
    "commas for thousands": 'node,start_min,end_min\na,0,120.0\nb,"2,880",\na,"17,280","1,080,000 s"\n',
    "three decimals": "node,start_h,end_h\na,0,2.000\nb,48.000,\na,288.000,300.000\n",
    "a row of units": "node,start,duration\n,[h],min\na,0,120\nb,48,\na,288,720\n",
    "durations": "date,time,node,duration (h)\n2025-03-01,09:30,a,2\n2025-03-03,09:30,b,n/a\n2025-03-13,09:30,a,720m\n",
    "JSON": json.dumps(events(), indent=4),
    "JSON, reversed and wrapped": json.dumps({"site": "x", "faults": events()[::-1]}),
    "JSON lines": "\ufeff" + "\n".join(map(json.dumps, events())),
    "events in CSV": "node_id,event_time,event_type,x\n" + "\n".join(",".join(map(str, e.values())) for e in events()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(form, tmp_path):
    path = tmp_path / "trace"
    path.write_bytes(SAVED[form] if isinstance(SAVED[form], bytes) else SAVED[form].encode())
    trace = read_trace(path)
    found = sorted((round(o.start_s), o.node, o.end_s and round(o.end_s)) for o in trace.outages)
    assert (found, round(trace.span_s)) == ([(o.start_s, o.node, o.end_s) for o in CLEAN.outages], CLEAN.span_s)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: no row names a column of times"),
        ("node,start\n", "holds no fault"),
        ("node,start\na,2025-03-01\n", "covers no time"),
        ("title\n\n" + table([*ISO[:2], "soon", *ISO[3:]]), "line 5: 'soon' is not a time"),
        (table([*ISO[:2], "09:30", *ISO[3:]]), "line 3: '09:30' is not a whole date"),
        (table([*ISO[:2], "7", *ISO[3:]]), "line 3: '7' is not written like"),
        (table([*ISO[:2], "", *ISO[3:]]), "line 3: it has no time"),
        (table([*ISO[:2], "2205-03-03", *ISO[3:]]), "line 3: '2205-03-03' is decades"),
        (table([*ISO[:2], "2025-03-03 09:30 CST", *ISO[3:]]), "line 3: .* the zone CST"),
        (table([ISO[1], ISO[0], *ISO[2:]]), "line 2: the fault ends before it starts"),
        ("node,start\na,01/02/2025\nb,02/03/2025\n", "line 2: '01/02/2025' may have the day or the month first"),
        ('node,start\na,1\nb,"1,200"\n', "line 3: '1,200' may have a decimal comma"),
        ("node;start\na;1\nb;1.200\n", "line 3: '1.200' may have a decimal point"),
        ("node,start\na,1,5\n", "line 2: it has more cells"),
        ('node,start,why\na,1,"x\nb,2,y\n', "line 2: .* quotation mark"),
        ("node,start,duration\na,1,5\n", "line 2: '5' is not a duration with a unit"),
        (json.dumps(events()[1:], indent=1), "line 2: a fault on 'a' ends that never started"),
        (json.dumps(events(("start", "end", "seen?", "start", "end")), indent=1).replace("fault_s", "s"), "line 14: "),
        (json.dumps(events(), indent=1)[:150], "line 10: this is not valid JSON"),
        ("PK\x03\x04", "not text"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_trace_that_cannot_be_read_names_the_line(text, cause, tmp_path):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(SamestepError, match=cause):
        read_trace(tmp_path / "trace")


def test_the_order_of_a_date_can_be_given(goodput, tmp_path):
    trace = tmp_path / "trace"
    trace.write_text("node,start\na,01/02/2025\nb,01/03/2025\n")
    assert [goodput(f"--date-order {order} --trace", trace)["trace"]["days"] for order in ("dmy", "mdy")] == [28, 1]
