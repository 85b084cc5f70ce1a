"""Writes to tensors are seen however they are made, and a forward or backward pass is not taken for one."""

import pytest
import torch
from torch import nn

from rankguard.state.format import device_buffer
from rankguard.worker.frameworks.torch.state.fingerprint import Fingerprints, Versions


def in_place(parameter):
    with torch.no_grad():
        parameter[0] += 1


def through_data(parameter):
    parameter.data.copy_(parameter + 1)


def new_data(parameter):
    parameter.data = parameter.data + 1


@pytest.mark.parametrize(("write", "is_uncounted"), [(in_place, False), (through_data, True), (new_data, True)])
@pytest.mark.parametrize("devices", [(), ("cpu",)], ids=["in host memory", "as on a device"])
def test_a_write_is_seen_once(write, is_uncounted, devices, monkeypatch):
    monkeypatch.setattr(device_buffer, "DEVICE_TYPES", devices)
    tensors = [nn.Parameter(torch.randn(40, 7).t()) for _ in range(20)]
    fingerprints = Fingerprints(tensors)
    for _ in range(2):
        write(tensors[13])
        assert fingerprints.changed() == ([13], is_uncounted)
        assert fingerprints.changed() == ([], False)


def test_tensors_of_any_kind_can_be_watched():
    with torch.inference_mode():
        uncounted = torch.zeros(3)
    freed = torch.ones(100)
    odd = [torch.empty(0), torch.eye(3).to_sparse(), torch.empty(4, device="meta"), torch.ones(1).expand(900)]
    tensors = [uncounted, freed, torch.tensor(True), torch.ones(5, dtype=torch.bfloat16), *odd]
    fingerprints = Fingerprints(tensors)
    assert fingerprints.changed() == ([], False)
    with torch.inference_mode():
        uncounted += 1
    freed.untyped_storage().resize_(0)
    assert fingerprints.changed() == ([0, 1], True)


@pytest.mark.parametrize("write", [in_place, through_data, new_data])
@pytest.mark.parametrize("index", [2, -1])
def test_a_loop_over_the_trained_parameters_is_seen_from_its_first_write_to_its_last(write, index):
    model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(20)))
    model[0].requires_grad_(False)
    versions = Versions()
    before = versions.of(model)
    write(list(model.parameters())[index])
    assert versions.of(model) != before


def test_a_parameter_that_takes_the_place_of_another_is_seen():
    model = nn.Linear(3, 3)
    versions = Versions()
    before = versions.of(model)
    model.load_state_dict(nn.Linear(3, 3).state_dict(), assign=True)
    assert versions.of(model) != before


def test_passes_and_freezing_write_to_no_parameter():
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Linear(4, 1))
    versions = Versions()
    before = versions.of(model)
    model(torch.arange(5)).sum().backward()
    model[1].requires_grad_(False)
    assert versions.of(model) == before


def test_data_has_a_version_if_it_has_tensors():
    data = {"shadow": [torch.zeros(50), torch.zeros(3)], "count": 1}
    versions = Versions()
    before = versions.of(data)
    assert versions.of({"shadow": [tensor.clone() for tensor in data["shadow"]]}) == before
    through_data(data["shadow"][1])
    assert versions.of(data) != before
    assert versions.of({"count": 1}) is None
