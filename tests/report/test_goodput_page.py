"""The calculator's page in Chromium, beside the terminal and the JSON of the same command."""

import pytest

from tests.report.calculator import ask, write_trace
from tests.report.test_pages import assert_sound

# For 1,000 h, 20 of the 400 nodes are down. For 100 h of those, 31 are: 248 GPUs.
FAULTS = [(f"n{node}", 0, 1000) if node < 20 else (f"n{node}", 500, 600) for node in range(31)]
DISTANCE_FROM_LOWEST_POINT = """(() => {
    const curve = document.querySelector('#spares polyline.migration');
    const lowest = [...curve.points].reduce((one, other) => other.y > one.y ? other : one);
    const shown = lowest.matrixTransform(curve.getScreenCTM());
    const dot = document.querySelector('#spares ellipse.migration').getBoundingClientRect();
    return Math.hypot(dot.x + dot.width / 2 - shown.x, dot.y + dot.height / 2 - shown.y);
})()"""


@pytest.fixture
def show(browser, command, tmp_path):
    """Opens the page, checks that the three forms agree, and returns the JSON."""
    trace = write_trace(tmp_path / "trace", FAULTS)

    def show(flags):
        flags = f"--trace {trace} --gpus 3200 {flags} --detect 0 --failover 0"
        page = tmp_path / "page.html"
        command("goodput", *flags.split(), "--html", page)
        assert_sound(browser, page, [("dark", 400), ("light", 1200)])
        answer = ask(command, flags)
        printed = " ".join(command("goodput", *flags.split()).split())
        for text in browser.texts("#advice h2, #advice h2 + p, #best tbody tr, #parts tbody tr"):
            assert " ".join(text.split()) in printed
        costs = [f"${cost['monthly_cost']:,} a month" for cost in answer["strategies"].values()]
        assert browser.texts("#strategies .note") == costs
        return answer

    return show


def test_a_broken_gpu_is_not_charged_beside_its_spare(show, browser):
    answer = show("--spares 248")
    assert answer["strategies"]["migration"]["share"] == 248 / 3200
    assert browser.texts("#strategies .migration .value") == ["7.75%"]
    assert "That is what you have" in browser.texts("#advice")[0]


def test_a_job_with_nowhere_to_move_waits_and_the_page_says_how_many_spares_to_keep(show, browser):
    answer = show("")
    assert browser.texts("#strategies .migration .value") == ["never finishes"]
    assert answer["best_spares"]["migration"]["spares"] == 248
    assert browser.texts("#advice h2") == ["With samestep, keep 248 spare GPUs."]
    assert browser.texts("#spares text.best") == ["best: 248, at 7.75%"]
    assert browser.value(DISTANCE_FROM_LOWEST_POINT) < 1

    browser.click("#spares summary")
    migration = dict(zip(*(browser.texts(f"#spares-table td:{end}-child") for end in ("first", "last")), strict=True))
    # With 20 spare nodes, which are 5% of the bill, the other 95% wait for a tenth of the time.
    assert [migration[spares] for spares in ("160", "248 (best)", "256")] == ["14.50%", "7.75%", "8.00%"]

    assert len(set(browser.texts("#strategies .meaning"))) == 4
    assert ["samestep" in text for text in browser.texts("#strategies .tile")] == [False, False, False, True]
    assumed = browser.texts("#assumed > span")
    assert "--price $4.00" in assumed and not any("--detect" in text for text in assumed)
    assert browser.value("document.querySelector('#assumed').getBoundingClientRect().bottom < innerHeight")


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus 1 --detect 0 --repair 0 --failover 0 --init 0 --checkpoint-interval 0 --checkpointless-overhead 0",
        "--gpus 10000000 --blast-radius 1 --gpu-mtbf 1s --repair 30d",
        "--job-gpus 64 --gpu-mtbf 1h --repair 30d",
        "--gpus 9 --spares 8",
    ],
)
def test_extreme_inputs_still_give_a_page(flags, browser, command, tmp_path):
    command("goodput", *flags.split(), "--html", tmp_path / "page.html")
    assert_sound(browser, tmp_path / "page.html", [("light", 400)])
