"""`samestep check` and `samestep monitor`, as an operator runs them."""

import json
import os
import signal
import subprocess

from tests.harness import PATIENCE_S, SAMESTEP, samestep
from tests.health.hardware import Hardware, address, put
from tests.hosts import Network, free_port


def test_check_passes_a_sound_node_and_names_all_that_is_wrong_with_another(tmp_path):
    node = Hardware(tmp_path, gpus=1)
    node.log_xid(0, 31)  # some process's own fault
    node.set_gpu(0, corrected=50_000, throttle=0x4, rows=-1)
    command = ["check", "--json", "--kernel-log", node.log, "--sysfs", node.sysfs]
    done = samestep(*command, env=os.environ | node.variables)
    found = json.loads(done.stdout)
    assert (done.returncode, found["healthy"], [v["action"] for v in found["verdicts"]]) == (0, True, ["restart"])
    assert [check["check"] for check in found["checks"] if check["ok"]][:3] == ["compute", "memory", "bandwidth"]

    node.set_gpu(0, lost=1)
    node.log_xid(0, 79)
    node.set_port("state", "1: DOWN")
    word = f"$(touch {tmp_path}/run); *"
    check = f"""[[check]]\nname = 'own'\ncommand = ['sh', '-c', 'echo "$0"; exit 3', '{word}']"""
    put(node.config, f"limits.memory_gb_s = 1e6\n{check}")
    done = samestep(*command, "--health", node.config, env=os.environ | node.variables)
    found = {verdict["sign"]: verdict for verdict in json.loads(done.stdout)["verdicts"]}
    assert (done.returncode, found.keys()) == (1, {"lost GPU", "Xid 79", "link down", "check own", "bandwidth check"})
    assert found["check own"]["evidence"] == ["exited with status 3", word]


def test_monitor_reads_every_value_of_the_driver_and_goes_on_while_it_hangs(tmp_path):
    check = (
        f"[[check]]\nname = 'slow'\ncommand = ['sh', '-c', 'test ! -e {tmp_path}/stall || sleep 600']\nevery_s = 0.1"
    )
    node = Hardware(tmp_path, gpus=2, settings=f"[limits]\nsustained_s = 0\nprobe_timeout_s = 2\n{check}")
    command = [*SAMESTEP, "monitor", "--json", "--health", node.config]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | node.variables, **pipes) as monitor:

        def next_verdict():
            verdict = json.loads(monitor.stdout.readline())
            return verdict["sign"], verdict["action"], verdict["subject"]

        try:
            assert "watching node" in monitor.stderr.readline()
            for values, sign, action in [
                ({"uncorrected": 1}, "uncorrected ECC errors", "move"),
                ({"rows": 1}, "remapped rows", "move"),
                ({"remap_pending": 1}, "pending remap", "move"),
                ({"remap_failed": 1}, "failed remap", "leave"),
                ({"throttle": 0x80}, "throttling", "move"),
                ({"link_errors": 100}, "NVLink errors", "move"),
                ({"link1": 0}, "NVLink down", "move"),
                ({"lost": 1}, "lost GPU", "leave"),
            ]:
                node.set_gpu(1, **values)
                assert next_verdict() == (sign, action, f"GPU {address(1)}")
            node.set_gpu(0, hangs=1)
            assert next_verdict() == ("hung probe", "move", "NVML")
            node.log_xid(0, 119)
            assert next_verdict() == ("Xid 119", "leave", f"GPU {address(0)}")
            (tmp_path / "stall").touch()
            assert next_verdict() == ("check slow", "move", "slow")
        finally:
            monitor.send_signal(signal.SIGTERM)
        assert monitor.wait(PATIENCE_S) == 0


def test_monitor_sees_the_newest_gpus_without_the_kernel_log_and_says_what_it_cannot_read(tmp_path):
    node = Hardware(tmp_path, gpus=3, settings="[limits]\nsustained_s = 0", is_newest=True)
    node.set_gpu(0, **{"field208.0": 9000, "field215.0": 0, "field208.1": 0, "field215.1": 0})
    node.send_xid(0, 79)  # before the monitor
    node.set_gpu(2, events=-1, temperature=-1)
    command = [*SAMESTEP, "monitor", "--json", "--health", node.config, "--kernel-log", tmp_path / "none"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | node.variables, **pipes) as monitor:
        try:
            assert "watching node" in monitor.stderr.readline()
            assert sorted(monitor.stderr.readline().partition("run without ")[2].strip() for _ in range(3)) == [
                "Xids from NVML for GPU 2 (Not Supported)",
                "the GPUs' NVLink errors, temperature (NVML gives none)",
                f"the kernel log ({tmp_path}/none: No such file or directory)",
            ]
            for strike, sign, action, gpu in [
                (lambda: node.send_xid(1, 48), "Xid 48", "leave", 1),
                (lambda: node.send_xid(0, 70), "Xid 70", "restart", 0),
                (lambda: node.set_gpu(1, temperature=90), "heat", "move", 1),
                (lambda: node.set_gpu(0, **{"field215.1": 100}), "NVLink errors", "move", 0),
                (lambda: node.set_gpu(0, **{"field230.0": 2}), "recovery action 2", "leave", 0),
            ]:
                strike()
                verdict = json.loads(monitor.stdout.readline())
                assert (verdict["sign"], verdict["action"], verdict["subject"]) == (sign, action, f"GPU {address(gpu)}")
        finally:
            monitor.send_signal(signal.SIGTERM)
        assert monitor.wait(PATIENCE_S) == 0 and not monitor.stderr.read()


def test_the_fabric_check_names_a_slow_node_and_a_slow_link(tmp_path):
    with Network("abcd") as network:
        for host in "abcd":  # all are limited, as real adapters are, so that no rate depends on the CPU
            rate = "10mbit" if host == "c" else "100mbit"
            commands = [
                "qdisc add dev eth1 root handle 1: htb default 1",
                f"class add dev eth1 parent 1: classid 1:1 htb rate {rate} burst 64k quantum 1500",
            ]
            if host == "a":
                commands += [
                    "class add dev eth1 parent 1: classid 1:2 htb rate 10mbit quantum 1500",
                    f"filter add dev eth1 parent 1: protocol ip u32 match ip dst {network.address('d')} flowid 1:2",
                ]
            subprocess.run(
                [*network.inside(host), "tc", "-batch", "-"], input="\n".join(commands), text=True, check=True
            )
        node = Hardware(tmp_path)
        flags = ["--json", "--health", node.config, "--nnodes", "4", "--rdzv-endpoint", network.endpoint("a")]
        checks = [
            subprocess.Popen(
                [*network.inside(host), *SAMESTEP, "check", *flags, "--node-name", host],
                env=os.environ | {"SAMESTEP_TOKEN": "secret"},
                stdout=subprocess.PIPE,
            )
            for host in "abcd"
        ]
        results = [json.loads(check.communicate(timeout=PATIENCE_S)[0]) for check in checks]
    assert [check.returncode for check in checks] == [1] * 4
    for result in results:
        assert len(result["links"]) == 12
        assert [(v["sign"], v["subject"]) for v in result["verdicts"]] == [("slow node", "c"), ("slow link", "a and d")]


def test_bad_input_gets_one_line_with_its_cause(tmp_path):
    config = tmp_path / "health.toml"
    put(config, "[limits]\nlink_flap = 2")
    put(tmp_path / "unwritable.toml", f"verdict_file = '{config}/verdicts.json'")
    alone = ["--nnodes", 2, "--rdzv-endpoint", f"localhost:{free_port()}", "--rdzv-conf", "join_timeout=1"]
    for arguments, token, status, cause in [
        (["run", "--health", config, __file__], "", 2, "line 2: there is no key 'link_flap' in [limits]"),
        (["monitor", "--health", tmp_path / "none"], "", 2, "can't read the health file"),
        (["monitor", "--publish", "--health", tmp_path / "unwritable.toml"], "", 2, "or set verdict_file"),
        (["check", "--kernel-log", tmp_path], "", 2, "check --kernel-log"),
        (["check", "--sysfs", config], "", 2, "check --sysfs"),
        (["check", *alone], "", 2, "SAMESTEP_TOKEN"),
        (["check", *alone, "--node-name", "a"], "secret", 1, "only a of 2 nodes came"),
    ]:
        done = samestep(*arguments, env=os.environ | {"SAMESTEP_TOKEN": token})
        assert (done.returncode, done.stderr.count("\n")) == (status, 1), done.stderr
        assert cause in done.stderr
