"""What the console says while workers load their earlier data again."""

from samestep._coordinator.core.data_replays import DataReplays
from samestep._protocol.messages import DataReplay


def test_one_line_speaks_for_all_ranks_and_comes_ever_less_often():
    replays = DataReplays()
    workers = {f"worker {rank}": rank for rank in range(1000)}
    lines = {}
    for now in range(200):
        for name, rank in workers.items():
            line = replays.on_report(name, rank, DataReplay(now, 9000, 3600 + rank, "why"), workers, now)
            if line:
                assert now not in lines
                lines[now] = line
    assert list(lines) == [0, 5, 15, 35, 75, 135, 195]
    assert lines[0] == "replaying the earlier data of rank 0: 0 of 9,000 items, about 60 min to go, because why"
    assert lines[35] == "replaying the earlier data of ranks 0-999: 34 of 9,000 items, about 77 min to go"


def test_a_replay_is_over_when_it_says_so_or_its_worker_is_lost():
    replays = DataReplays()
    assert replays.on_report("a", 0, DataReplay(1, 9, 8.0), {"a"}, 0.0)
    assert not replays.describe({"b"})
    assert replays.on_report("b", 0, DataReplay(1, 9, 8.0), {"b"}, 1.0)
    assert not replays.on_report("b", 0, DataReplay(9, 9, 0.0), {"b"}, 2.0)
    assert not replays.describe({"a", "b"})
