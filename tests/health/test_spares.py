"""Whether an agent's spares count as ready."""

import asyncio
from types import SimpleNamespace

from samestep._agent.devices import Devices
from samestep._agent.health import active
from samestep._agent.health.config import read_config
from samestep._agent.health_reporter import NodeHealth
from tests.health.hardware import Hardware


def test_a_spare_is_ready_only_while_its_host_computes_right(tmp_path, monkeypatch):
    config = read_config(str(Hardware(tmp_path, settings="spare_every_s = 0.1").config))
    reported = []
    verdicts = []
    pool = SimpleNamespace(has_spares=True, assigned=list, on_health=reported.append)
    settings = SimpleNamespace(node="n", health=config, workers=1)

    async def watch():
        health = NodeHealth(settings, SimpleNamespace(start=None), Devices([], 1), pool, verdicts.append)
        running = asyncio.create_task(health.run())

        async def until_reported(is_healthy):
            while (health.take_update(), reported[-1])[1] != is_healthy:
                await asyncio.wait([running], timeout=0.01)
                assert not running.done()

        await until_reported(True)
        assert not reported[0], "it was ready before any check"
        with monkeypatch.context() as bad_chip:
            bad_chip.setattr(active, "math", SimpleNamespace(sqrt=lambda square: square**0.5 + (square == 49)))
            await until_reported(False)
        await until_reported(True)

    asyncio.run(watch())
    assert [(verdict.sign, verdict.action) for verdict in verdicts] == [("compute check", "leave")]
