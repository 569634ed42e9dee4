"""Real hangs, and the stacks that explain them."""

import json
import os
import re

from tests.harness import SCRIPTS, Job, fault, samestep, wait_until

TRAIN = "train_hanging.py"


def line_of(script, text):
    return next(number for number, line in enumerate((SCRIPTS / script).read_text().splitlines(), 1) if text in line)


def live_groups(job):
    result = samestep("stacks", job.run.path, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["groups"]


def test_each_kind_of_hang_is_explained(oracle, tmp_path):
    plan = [
        fault("forward", 1, 4, "wait_for_good"),
        fault("forward", 2, 7, "backtrack_with_the_gil"),
        fault("forward", 0, 10, "sleep_with_the_gil"),
        fault("forward", 1, 13, "freeze"),
        *(fault("loop head", rank, 16, "wait_for_data") for rank in range(3)),
        *(fault("forward", rank, 19, "wait_for_a_message") for rank in range(3)),
    ]
    with Job(tmp_path, TRAIN, ranks=3, flags=["--spares", 1, "--hang-timeout", 3], plan=plan) as job:
        job.await_status(lambda _: "They all stopped together" in job.console, "the standstill")
        groups = live_groups(job)
        page = tmp_path / "page.html"
        assert samestep("report", job.run.path, "--html", page).returncode == 0
        (tmp_path / "data").touch()
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, ranks=3)).assert_lossless()
    assert [incident["ranks"] for incident in incidents] == [[1], [2], [0], [1], []]
    waits, spins, sleeps, frozen, deadlock = (re.split(r"\n(?=rank)", incident["stacks"]) for incident in incidents)

    for (odd, *others), rank, function, call in [
        (waits, 1, "wait_for_good", "Event().wait()"),
        (spins, 2, "backtrack_with_the_gil", "re.fullmatch"),
        (sleeps, 0, "sleep_with_the_gil", ".pause()"),
    ]:
        frame = f'{TRAIN}", line {line_of(TRAIN, call)}, in {function}'
        assert odd.startswith(f"rank {rank} on ") and frame in odd and ("holds the GIL" in odd) == (rank != 1)
        assert others and all("in train_step" in other and function not in other for other in others)
        assert frame in job.console and frame.replace('"', "&#34;") in page.read_text()
    assert not (tmp_path / "interrupted").exists()

    # The others are one all-reduce ahead, also after recoveries, and ranks 0 and 1 have a second group.
    for odd, *others in (waits, spins, sleeps, frozen):
        counts = [int(re.search(r"ranks 0-2: \w+ \(count (\d+)\)", text)[1]) for text in (odd, *others)]
        assert set(counts[1:]) == {counts[0] + 1}
    assert "gloo group of ranks 0-1: broadcast (count 5)" in waits[0]
    assert spins[1].startswith("ranks 0-1 on ")
    assert "its process is stopped" in frozen[0] and "File" not in frozen[0]
    assert all("recv with member" in text and "in wait_for_a_message" in text for text in deadlock)

    assert job.console.count("They all stopped together") == 1
    assert "in wait_for_data" in job.console and "in wait_for_data" in page.read_text()
    assert sorted(group["ranks"] for group in groups) == [[0, 1], [2]]
    assert {group["threads"][0]["frames"][0]["function"] for group in groups} == {"wait_for_data"}


def test_the_command_interrupts_no_system_call_and_leaves_the_script_its_signals(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with Job(tmp_path, "block_in_c.py", ranks=3) as job:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 3, "the script's handlers")
        wait_until(lambda: all(group["threads"] for group in live_groups(job)), "an answer after them")
        (tmp_path / "go").touch()
        wait_until(lambda: len(list(tmp_path.glob("blocked-*"))) == 3, "the system calls")
        frame = {
            "file": str(SCRIPTS / "block_in_c.py"),
            "line": line_of("block_in_c.py", ".poll("),
            "function": "blöck",
        }

        def once_all_are_in_the_call():
            groups = live_groups(job)
            innermost = [thread["frames"][0] for group in groups for thread in group["threads"]]
            return len(groups) == 2 and innermost == [frame] * 2 and groups

        odd, others = wait_until(once_all_are_in_the_call, "the stacks")
        assert (odd["ranks"], odd["note"], others["ranks"]) == ([2], "one of its threads holds the GIL", [0, 1])
        assert [thread["name"] for thread in odd["threads"] + others["threads"]] == ["MainThread"] * 2
        assert odd["threads"] == others["threads"]
        assert samestep("stacks", job.run.path).stdout.splitlines()[1].startswith("rank 2 on ")
        with open(tmp_path / "fifo", "wb", buffering=0) as fifo:
            fifo.write(b"x")
            job.wait()
    assert [(tmp_path / f"result-{rank}").read_text() for rank in range(3)] == ["(1, [])"] * 3
    ended = samestep("stacks", job.run.path)
    assert (ended.returncode, "no job is running" in ended.stderr) == (1, True)
