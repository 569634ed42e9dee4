"""What stays attached from one of a script's trainings to the next."""

import copy

import torch

from samestep._integrations import succession
from samestep._integrations.succession import Succession


def training(model):
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def test_earlier_models_and_their_live_copies_stay_attached():
    trainings = Succession()
    first = training(torch.nn.Linear(2, 2))
    assert trainings.follow_with(first) == first
    assert trainings.follow_with(first).keys() == {"model_2", "optimizer_2"}
    trainings.watch_copies()
    copy.deepcopy(first["model"])
    teacher = copy.deepcopy(first["model"])
    copies, model = trainings.follow_with(training(copy.deepcopy(first["model"])))["earlier_models_3"]
    assert model is first["model"] and list(map(id, copies)) == list(map(id, teacher.parameters()))
    assert trainings.was_dropped(first) and not trainings.was_skipped(first)  # its optimizer
    assert not trainings.was_dropped(training(first["model"]))


def test_what_is_too_large_is_known_for_as_long_as_it_lives(monkeypatch):
    monkeypatch.setattr(succession, "_MOST_EARLIER_BYTES", 8)
    trainings = Succession()
    first = training(torch.nn.Linear(2, 2))
    trainings.follow_with(first)
    trainings.watch_copies()
    _teacher = copy.deepcopy(first["model"])
    assert "earlier_models_2" not in trainings.follow_with(training(torch.nn.Linear(2, 2)), is_skipping=True)
    assert trainings.has_dropped_copies and trainings.was_skipped(first)
    assert trainings.live_dropped_model() == "Linear"
    del first
    assert not trainings.live_dropped_model()
