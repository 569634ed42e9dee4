"""How marked functions, DataLoaders and gloo's sockets are told from their likes."""

import socket
import sys

import pytest

from samestep._worker.collectives import gloo
from samestep._worker.marked import Marked, MarkedFunctions, name_of
from samestep._worker.state.loader_sites import Site, keys_of, match_keys


def keys(bodies, is_in_setup):
    functions = MarkedFunctions()
    marks = [Marked(body, name_of(body), is_step=True) for body in bodies]
    for marked in marks:
        functions.add(marked, is_in_setup)
    found = [functions.kind_of(marked).key for marked in marks]
    return found, [functions.get(key).body for key in found]


def make_step(model):
    def step():
        return model

    return step


def test_functions_of_one_name_that_are_marked_in_set_up_have_keys_of_their_own():
    first = make_step("generator")
    bodies = [first, make_step("critic"), first, make_step("teacher")]
    assert keys(bodies, is_in_setup=True) == (["step#1", "step#2", "step#1", "step"], bodies)


def test_the_key_of_a_function_that_is_marked_later_does_not_depend_on_those_before_it():
    def step():
        pass

    bodies = [step, make_step("model"), lambda: min(1, 2), lambda: max(1, 2)]
    together, _ = keys(bodies, is_in_setup=False)
    assert len(set(together)) == len(bodies)
    assert together == [keys([body], is_in_setup=False)[0][0] for body in bodies]


SCRIPT = "train = make()\nheld_out = make()\n"


def sites_in(script):
    """Newest first."""
    sites = []
    exec(script, {"make": lambda: sites.insert(0, Site.of(sys._getframe(1)))})
    return sites


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (SCRIPT, [0, 1]),
        ("# a comment\n" + SCRIPT, [0, 1]),
        ("print\n" + SCRIPT, [0, 1]),
        ("# a comment\ntrain = make()\nheld_out = None\n", [1]),  # the second is made later, inside the loop
    ],
)
def test_each_loader_finds_its_own_state_after_an_edit(edited, expected):
    saved = keys_of(site.name for site in sites_in(SCRIPT))
    assert match_keys(saved, sites_in(edited), pytest.fail) == [saved[index] for index in expected]


def test_loaders_that_can_not_be_matched_are_reported():
    doubts = []
    saved = keys_of(site.name for site in sites_in(SCRIPT))
    assert match_keys(saved, sites_in(SCRIPT + "extra = make()\n"), doubts.append) == [None] * 3
    assert len(doubts) == 1


def test_a_listener_that_the_script_opens_meanwhile_is_not_taken_for_gloos(monkeypatch):
    create = gloo._create_devices
    with socket.socket() as scripts_own:

        def create_while_the_script_listens(*arguments):
            scripts_own.listen()
            return create(*arguments)

        scripts_own.bind(("127.0.0.1", 0))
        monkeypatch.setattr(gloo, "_create_devices", create_while_the_script_listens)
        devices, listeners, _ = gloo.open_devices("127.0.0.1", False)
        assert len(listeners) == len(devices) and scripts_own.getsockname() not in listeners
