"""From files and readings to verdicts."""

import asyncio
import os
import queue
import threading
import time
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, strategies
from torch.utils._python_dispatch import TorchDispatchMode

from samestep._agent.health import active, exercise, network, shared_verdicts
from samestep._agent.health.config import Config, Limits, read_config
from samestep._agent.health.kernel_log import KernelLog, parse
from samestep._agent.health.nvml import CORRECTED
from samestep._agent.health.ports import read_ports
from samestep._agent.health.readings import CheckResult, Gpu, Port, SourceUnavailable
from samestep._agent.health.rules import Rules
from samestep._protocol.errors import UsageError
from samestep._protocol.health import Action
from samestep._transport.threads import in_thread
from tests.health.hardware import put

FALLEN = "NVRM: Xid (PCI:0000:05:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


def xid(code, text="", bus=5):
    return f"NVRM: Xid (PCI:0000:{bus:02x}:00): {code}, {text}\n"


def judge(text, rules=None, now=0.0):
    return (rules or Rules("n", Config())).on_log(parse(text.encode()), now)


@pytest.mark.parametrize(
    "data",
    [
        f"4,1207,81234567,-;{FALLEN}\n SUBSYSTEM=pci\n".encode(),
        f"[81234.567890] usb 1-1: new device\r\n[81234.567891] {FALLEN}\r\n".encode(),
        f"[Sun Feb 23 16:24:18 2025] {FALLEN}\r[Sun Feb 23 16:24:19 2025] more".encode(),
        f"Feb 23 16:24:18 gpu-07 kernel: {FALLEN}".encode("utf-16"),
        f"\x1b[32m[81234.567890] \x1b[0m\x1b[33mNVRM\x1b[0m{FALLEN[4:]}\x1b[0m\n".encode("utf-8-sig"),
        b"\xff\xc3\0\0" + FALLEN.replace(" ", "\xa0").encode().replace(b"Xid", b"X\x80id") + b" \0\x1a",
    ],
)
def test_every_form_of_the_log_reads_the_same(data, tmp_path):
    (tmp_path / "log").write_bytes(data)
    (entry,) = KernelLog(str(tmp_path / "log"), is_following=False).read()
    assert (entry.code, entry.address, entry.text) == (79, "0000:05:00", FALLEN)


@given(strategies.binary())
def test_no_bytes_hide_the_next_line(noise):
    assert parse(noise + b"\n" + FALLEN.encode())[-1].text == FALLEN


def test_a_followed_log_skips_its_past_and_survives_torn_lines_and_rotation(tmp_path):
    path = tmp_path / "log"
    path.write_text(xid(79))
    log = KernelLog(str(path), is_following=True)

    def codes_after(text):
        with path.open("a") as file:
            file.write(text)
        return [entry.code for entry in log.read() + log.read()]

    assert log.read() == []
    assert codes_after(xid(119)[:-4]) == []
    assert codes_after("9, timeout\n") == [119]
    path.rename(tmp_path / "log.1")
    assert codes_after(xid(48) + xid(64)) == [48, 64]
    path.write_text("")
    assert codes_after(xid(95)) == [95]
    with pytest.raises(SourceUnavailable, match="No such file"):
        KernelLog(str(tmp_path / "none"), is_following=True).read()


@pytest.mark.parametrize(
    ("line", "action"),
    [
        (xid(48), "leave"),
        (xid(63), "move"),
        (xid(31), "restart"),
        (xid(45), "ignore"),
        (xid(7777), "ignore"),
        (xid(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 08"), "leave"),
        (xid(145, "RLW_REMAP Nonfatal XC0 i0 Link 00"), "ignore"),
        (xid(154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"), "leave"),
        (xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"), "ignore"),
        ("NVRM: Xid (0000:03:00): 13, Channel 00000001", "restart"),
        ("NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.", "leave"),
        ("nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 20034, Fatal, Link 30 LTSSM Fault Up", "leave"),
        ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress error", "ignore"),
    ],
)
def test_each_line_gets_its_action_and_is_the_evidence(line, action):
    assert [(verdict.action, verdict.evidence) for verdict in judge(line)] == [(action, (line.strip(),))]


def test_a_burst_is_one_verdict_for_each_gpu():
    rules = Rules("n", Config(xid={43: Action.MOVE}))
    first, second = judge(xid(45) * 50 + xid(999) + xid(48) + xid(63) + xid(43, bus=6), rules)
    assert (first.action, first.sign, len(first.evidence), second.action) == ("leave", "Xid 48", 4, "move")
    assert "Xid 999 (unknown" in first.reason
    assert judge(xid(48), rules, now=30) == []
    assert rules.active_verdicts(now=10_000) == [first], "a warning lapses, and a GPU that needs a reset stays bad"
    assert rules.verdicts_to_share(now=30) == [first, second]
    assert rules.verdicts_to_share(now=10_000) == [], "a repaired node is shunned by every later job"


def activities(rules, method, readings, every_s):
    return [[v.sign for v in getattr(rules, method)([one], index * every_s)] for index, one in enumerate(readings)]


def test_counters_count_by_their_rate():
    def gpus(*totals):
        return [Gpu(0, counters={CORRECTED: total}) for total in totals]

    assert not any(activities(Rules("n", Config()), "on_gpus", gpus(*range(10**6, 10**6 + 900, 9)), every_s=60))
    rules = Rules("n", Config())
    assert activities(rules, "on_gpus", gpus(5000, 0, 60, 120, 180), every_s=60) == [[], [], [], [CORRECTED], []]
    assert rules.active_verdicts(240) and not rules.on_gpus(gpus(180), 1000) and not rules.active_verdicts(1000)


def test_heat_counts_once_it_lasts():
    gpus = [Gpu(0, temperature_c=heat, slowdown_c=89) for heat in (95, 95, 70, 95, 95, 95)]
    assert activities(Rules("n", Config()), "on_gpus", gpus, every_s=20) == [[]] * 5 + [["heat"]]
    assert not any(activities(Rules("n", Config(ignore=("heat",))), "on_gpus", gpus, every_s=20))


def test_ports_that_go_down_flap_or_make_errors():
    up = Port("mlx5_1/1", True, "", flaps=255)
    down = Port("mlx5_1/1", False, "", flaps=255)
    for ports, every_s, last in [
        ([down] * 5, 60, []),  # it never had a cable
        ([up, down, down], 60, ["link down"]),
        ([up, down] * 3, 2, ["link flaps"]),  # though its own counter is full
        ([replace(up, errors={"symbol_error": count}) for count in (7000, 7050, 7100)], 60, ["link errors"]),
    ]:
        assert activities(Rules("n", Config()), "on_ports", ports, every_s) == [[]] * (len(ports) - 1) + [last]
        assert not any(activities(Rules("n", Config(ignore=("mlx5_1",))), "on_ports", ports, every_s))


def test_sysfs_gives_physical_ports_only(tmp_path):
    for name, text in {"state": "4: ACTIVE", "counters/symbol_error": "14\r", "counters/link_downed": "N/A"}.items():
        put(tmp_path / "class/infiniband/mlx5_0/ports/1" / name, text)
    (tmp_path / "class/net").mkdir()
    for name, bus, flags in [("eth0", "pci0", "0x1003"), ("unused", "pci0", "0x1002"), ("veth1", "virtual", "0x1003")]:
        for file, text in {"operstate": "down", "flags": flags, "carrier_down_count": 2}.items():
            put(tmp_path / "devices" / bus / "net" / name / file, text)
        os.symlink(tmp_path / "devices" / bus / "net" / name, tmp_path / "class/net" / name)
    ports = read_ports(str(tmp_path))
    assert [(port.name, port.is_up, port.flaps, port.errors) for port in ports] == [
        ("mlx5_0/1", True, None, {"symbol_error": 14}),
        ("eth0", False, 2, {}),
    ]
    assert read_ports(str(tmp_path / "class")) == ports
    assert read_ports(str(tmp_path / "class/infiniband")) == ports[:1]


CHECK = "[[check]]\nname = 'a'\ncommand = ['true']\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("# every = 1\nevery = 1", "line 2: there is no key 'every'; did you mean 'every_s'?"),
        ("[limits]\nwindow_s = 1\n[job]\nwindow_s = 1", "line 4: there is no key 'window_s' in [job]; choose from"),
        ("\nlimits.link_flaps = 0", "line 2: limits.link_flaps is wrong"),
        ("\n\njob = { slow_ratio = nan }", "line 3: job.slow_ratio is wrong"),
        ("\n[limit]", "line 2: there is no key 'limit'; did you mean 'limits'?"),
        ("[xid]\n31 = 'move'\n32 = 'reboot'", "line 3: give an Xid's number"),
        (CHECK + "[[check]]\nname = 'b'\ncommand = 'true'", "line 6: check.command is wrong"),
        (CHECK + "[[check]]\nname = 'b'", "line 4: check is wrong: object missing required field `command`"),
        (CHECK + CHECK, "line 5: two checks are called 'a'"),
        (CHECK.replace("true", "no-such-program"), "line 3: there is no program"),
        ("\nevery_s 2", "at line 2"),
        ("[job]\nrepair_replicas = true\nmend_twins = true", "line 3: repair_replicas and mend_twins are two names"),
        ("[job]\nrepair_replicas = 'no'", "line 2: job.repair_replicas is wrong"),
        ("[job]\nrepair_replica = true", "did you mean 'repair_replicas'?"),
    ],
)
def test_a_mistake_in_the_health_file_is_named_with_its_line(text, problem, tmp_path):
    (tmp_path / "health.toml").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    with pytest.raises(UsageError) as raised:
        read_config(str(tmp_path / "health.toml"))
    assert problem in str(raised.value)


@pytest.mark.parametrize("key", ["repair_replicas", "mend_twins"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_repairs_are_turned_off_by_either_name(key, encoding, tmp_path):
    (tmp_path / "health.toml").write_text(f"[job]\n{key} = false\n", encoding=encoding)
    assert not read_config(str(tmp_path / "health.toml")).job.repair_replicas


def test_only_a_gpus_xid_points_at_processes():
    rules = Rules("n", Config())
    switch_line = "nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 20034, Fatal, pid=9\n"
    verdicts = judge(xid(31, "pid=7, name=python") + xid(13, bus=6) + switch_line, rules)
    assert [rules.xid_pids(verdict) for verdict in verdicts] == [{7}, set(), None]


@pytest.mark.parametrize("nodes", range(2, 12))
def test_rounds_have_disjoint_pairs_and_cover_a_small_fabric(nodes):
    rounds = network.rounds(nodes)
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)
    pairs = sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs)
    assert pairs == list(combinations(range(nodes), 2)) if nodes <= 8 else len(set(pairs)) == len(pairs) > 3 * nodes


@pytest.mark.parametrize(
    ("is_slow", "least", "subjects"),
    [
        (lambda a, b: False, 0, []),
        (lambda a, b: 2 in (a, b), 0, ["c"]),
        (lambda a, b: b == 1, 0, ["b"]),
        (lambda a, b: {a, b} == {0, 3}, 0, ["a and d"]),
        (lambda a, b: True, 50, [f"{a} and {b}" for a, b in combinations("abcd", 2)]),
    ],
)
def test_blame_falls_on_a_node_only_if_no_peer_does_better(is_slow, least, subjects):
    rates = {(a, b): 20 if is_slow(a, b) else 80 + 5 * a for a in range(4) for b in range(4) if a != b}
    assert [verdict.subject for verdict in network.blame("abcd", rates, least)] == subjects


class BadChip(TorchDispatchMode):
    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is self.operation:
            result.view(-1).view(torch.uint8)[4002] ^= 0x10
        return result


def test_the_active_checks_see_one_wrong_bit_and_one_slow_gpu():
    cpu = torch.device("cpu")
    with BadChip(torch.ops.aten.mm.default):
        assert not exercise.compute(cpu, rounds=1).ok
    with BadChip(torch.ops.aten.bitwise_xor.Scalar_out):
        assert not exercise.memory(cpu, blocks=1).ok
    rates = {active.HOST: 20, "GPU 0": 2600, "GPU 1": 1100}
    judged = active.judge_bandwidth(
        {name: [CheckResult("bandwidth", True, "", rate)] for name, rate in rates.items()}, 1
    )
    assert [trial.ok for (trial,) in judged.values()] == [True, True, False]


def test_every_xid_for_which_nvidia_names_an_action_gets_one():
    restarts = "8 11 13 25 31 32 39 40 41 60 68 69 70 71 72 75 76 77 80 82 83 84 85 86 88 89 94 139"
    resets = "46 48 54 62 64 79 95 109 110 119 120 136 140 143 151 155 156 158 167 169"
    actions = {code: judge(xid(code))[0].action for code in range(1, 173)}
    expected = dict.fromkeys([*map(int, restarts.split()), *range(96, 106), *range(126, 136)], "restart")
    expected |= dict.fromkeys(map(int, resets.split()), "leave") | dict.fromkeys([63, 74, 92, 159], "move")
    assert {code: action for code, action in actions.items() if action != "ignore"} == expected


def test_a_ports_rate_is_judged_against_its_own_best_and_the_limit():
    def ports(*rates):
        return [Port("mlx5_1/1", rate != 10, "", rate_gbit_s=rate) for rate in rates]  # it says 10 while it is down

    rules = Rules("n", Config())
    assert activities(rules, "on_ports", ports(400, 10, 200, 200), every_s=30) == [[], [], [], ["link rate"]]
    assert rules.active_verdicts(90)[0].reason == "mlx5_1/1 runs at 200 Gbit/s, and not at 400"
    assert not rules.on_ports(ports(400), 120) and not rules.active_verdicts(120)
    assert not any(activities(Rules("n", Config()), "on_ports", ports(200, 200, 400, 400), every_s=60))
    strict = Rules("n", Config(limits=Limits(port_gbit_s=400)))
    assert activities(strict, "on_ports", ports(200, 200), every_s=60) == [[], ["link rate"]]


def test_corrupt_rdma_packets_move_a_node_and_lost_ones_are_only_logged(tmp_path):
    rules = Rules("n", Config())

    def verdicts_at(count):
        for name in ("mlx5_0/ports/1/hw_counters/rx_icrc_encapsulated", "efa0/ports/1/hw_counters/rx_drops"):
            put(tmp_path / name, count)
        return [(v.subject, v.sign, v.action) for v in rules.on_ports(read_ports(str(tmp_path)), 0)]

    for adapter, rate in [("mlx5_0", "2.5 Gb/sec (1X SDR)"), ("efa0", "100 Gb/sec (4X EDR)")]:
        put(tmp_path / adapter / "ports/1/state", "4: ACTIVE")
        put(tmp_path / adapter / "ports/1/rate", rate)
    assert verdicts_at(5000) == []
    assert verdicts_at(5100) == [("efa0/1", "lost packets", "ignore"), ("mlx5_0/1", "link errors", "move")]
    assert [port.rate_gbit_s for port in read_ports(str(tmp_path))] == [100, 2.5]


def test_the_monitors_verdicts_count_once_and_only_while_it_renews_them(monkeypatch):
    reports = []
    publisher = shared_verdicts.VerdictPublisher(reports.append)
    found = judge(xid(63) + xid(31, bus=6) + xid(92, bus=7) + xid(74, bus=8))
    publisher.update(found)
    publisher.update(found)
    (report,) = reports
    passed = shared_verdicts.parse(report, "the job's name")
    assert [(v.node, v.sign) for v in passed] == [("the job's name", f"Xid {code}") for code in (63, 92, 74)]

    rules = Rules("n", Config(ignore=("Xid 92",)))
    judge(xid(63), rules)
    assert [verdict.sign for verdict in rules.on_monitor(passed, 1)] == ["Xid 74"]
    assert [verdict.sign for verdict in rules.active_verdicts(1)] == ["Xid 63", "Xid 74"]
    assert rules.is_known_from_monitor(*judge(xid(74, bus=8), rules)) and not rules.on_monitor(passed, 2)
    assert [verdict.action for verdict in rules.on_monitor(judge(xid(74, "Fatal", bus=8)), 3)] == ["leave"]

    later = time.time() + 3600
    monkeypatch.setattr(shared_verdicts, "time", SimpleNamespace(time=lambda: later))
    assert shared_verdicts.parse(report, "n") == []
    publisher.update(found)
    assert len(shared_verdicts.parse(reports[1], "n")) == 3
    with pytest.raises(SourceUnavailable, match="the monitor's verdicts"):
        shared_verdicts.parse(b"{}", "n")


def test_a_probe_that_ends_after_its_reader_was_cancelled_prints_nothing(caplog):
    is_cancelled = threading.Event()

    async def cancel_in_a_read():
        threads = queue.Queue()
        reading = in_thread(lambda: (threads.put(threading.current_thread()), is_cancelled.wait()))
        thread = threads.get()
        reading.cancel()
        await asyncio.sleep(0)
        is_cancelled.set()
        thread.join()
        await asyncio.sleep(0)

    asyncio.run(cancel_in_a_read())
    assert not caplog.records
