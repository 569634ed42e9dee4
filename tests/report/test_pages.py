"""The pages in Chromium."""

import re

import pytest

from tests.report.logs import busy, by_hand, write_log

MARKUP = '</li></script><img src=x onerror="document.title=1">{{7*7}}&amp;'
SPILLS = """document.documentElement.scrollWidth > innerWidth
    || [...document.querySelectorAll('.value')].some(value => value.scrollWidth > value.clientWidth)"""
COLOURS = """[...document.querySelectorAll('section, .note, .value, th')].map(e => getComputedStyle(e).color)
    .concat(getComputedStyle(document.querySelector('section')).backgroundColor)"""


def luminance(colour):
    red, green, blue = ((int(part) / 255) ** 2.2 for part in re.findall(r"\d+", colour))
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05


def assert_sound(browser, page, looks=(("light", 1200), ("dark", 400))):
    for scheme, width in looks:
        browser.open(page.as_uri(), scheme, width)
        assert (browser.errors(), browser.requests()) == ([], {page.as_uri()})
        assert not browser.value(SPILLS)
        *inks, paper = map(luminance, browser.value(COLOURS))
        assert (paper > 0.5) == (scheme == "light")
        assert all(max(ink / paper, paper / ink) >= 4.5 for ink in inks)


def test_a_report(browser, command, tmp_path):
    run = write_log(tmp_path / "<b>run", by_hand(MARKUP, MARKUP))
    page = tmp_path / "page.html"
    command("report", run, "--html", page, "--price", 900, "--tokens-per-step", 4000)
    assert_sound(browser, page)
    assert browser.texts(".value") == ["81.0%", "400", "3", "50.0%", "$83.50"]
    assert browser.texts("#throughput td")[3:] == ["Tokens a second per GPU", "1,619", "2,000"]
    assert f"rank 1: from {MARKUP} to c" in browser.texts("#i1 li")
    assert f"NVRM: Xid 79, {MARKUP}" in browser.texts("#verdicts code")
    assert browser.value("[document.title, document.images.length]") == ["<b>run · samestep", 0]
    assert "hunter2" not in page.read_text()

    # Rank 1's pause began 120 s into 614, on the axis of the chart above it.
    boxes = "['.plot', '.lane:nth-child(2) a'].map(s => document.querySelector(s).getBoundingClientRect().toJSON())"
    plot, mark = browser.value(boxes)
    assert (mark["x"] - plot["x"]) / plot["width"] == pytest.approx(120 / 614, abs=0.005)

    command("report", run, write_log(tmp_path / "other", busy(4, 2)), "--html", page)
    assert_sound(browser, page, [("dark", 1200)])
    assert browser.texts("#runs td:first-child") == ["<b>run", "other"]
    assert len(browser.texts(".lane")) == 2 + 4


def test_a_report_of_16384_ranks_and_1000_incidents(browser, command, tmp_path):
    page = tmp_path / "page.html"
    events = list(busy(16384, 1000, padding=2000))
    command("report", write_log(tmp_path, events), "--html", page, "--price", 4)
    assert page.stat().st_size < 5e6
    assert_sound(browser, page, [("light", 1200)])
    assert browser.value("document.documentElement.scrollHeight") < 4000
    assert (len(browser.texts(".lane")), len(browser.texts("#incidents summary"))) == (32, 1000)

    browser.click("#b1-1 summary")
    assert len(browser.texts("#b1-1 .lane")) > 10
    browser.click("#b1-1 div.lane a")
    (ranks,) = browser.texts("#incidents details[open] summary > :nth-child(4)")
    assert 0 <= int(ranks.partition("-")[0]) < 512

    incidents = [event for _, event in events if hasattr(event, "ranks")]
    rank = incidents[-1].ranks[0]
    browser.type("#filter", f"rank {rank}")
    numbers = [str(incident.number) for incident in incidents if rank in incident.ranks]
    assert browser.texts("#incidents summary > :first-child") == numbers


def test_cost_against_cluster_size(browser, command, tmp_path):
    page = tmp_path / "page.html"
    command("goodput", "--gpus", 5184, "--job-gpus", 4096, "--blast-radius", 64, "--spares", 32, "--html", page)
    assert_sound(browser, page)
    assert browser.texts(".tile .note")[3] == "$917,088 a month"
    assert browser.texts("#sizes tr:last-child td")[:2] == ["131,072", "never finishes"]
    heights = browser.value(
        "[...document.querySelectorAll('circle')].map(dot => 100 - parseFloat(dot.getAttribute('cy')))"
    )
    assert heights[4:] == pytest.approx([19.73, 15.70, 11.14, 6.14])
    for flags in ("--gpus 1 --price 0", "--gpus 10000000", "--detect 0 --repair 0 --failover 0"):
        command("goodput", *flags.split(), "--html", page)
        assert_sound(browser, page, [("light", 400)])
