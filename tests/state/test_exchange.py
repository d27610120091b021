"""How tensors cross to a card and back, as far as that shows without one."""

import os
import types

import jax
import numpy as np
import pytest
import torch
from cuda_layers import AWKWARD
from helpers import as_torch, mlp, same

from torch_bridge import BridgeWarning, JittableModule
from torch_bridge.stages import core
from torch_bridge.state import convert, placement


@pytest.mark.parametrize("name", AWKWARD)
def test_dlpack_gives_the_values_aligned_and_in_the_default_layout(name):
    tensor = AWKWARD[name](torch.randn(4, 6))
    array = convert.device_view(tensor)
    same(as_torch(array), tensor.resolve_conj().resolve_neg())
    assert array.unsafe_buffer_pointer() % convert.ALIGNMENT == 0
    assert array.format.layout.major_to_minor == tuple(range(tensor.ndim))


def test_dlpack_does_not_copy_a_plain_tensor():
    tensor = torch.randn(4, 6)
    assert convert.device_view(tensor).unsafe_buffer_pointer() == tensor.data_ptr()


@pytest.fixture
def cards(monkeypatch):
    """JAX's CPU devices 0 and 1 as the cards 2 and 1 of a process that was given only those."""
    devices = jax.devices()[:2]
    client = types.SimpleNamespace(platform_version="cuda", local_devices=lambda: found)
    found = [
        types.SimpleNamespace(platform="gpu", client=client, local_hardware_id=number, real=device)
        for number, device in zip((2, 1), devices)
    ]
    monkeypatch.setattr(core, "find_device", lambda wanted: found[0])
    monkeypatch.setattr(core, "Placement", lambda card: placement.Placement(card.real))
    monkeypatch.setattr(core, "home_of", lambda model: torch.device("cuda", model.card))
    return devices


def device_for(card, **options):
    model = mlp()
    model.card = card
    return JittableModule(model, **options).params["0.bias"].device


def test_a_wrapper_picks_the_models_card_unless_the_user_has_chosen(cards):
    assert [device_for(2), device_for(1), device_for(1, device="cuda:0")] == [*cards, cards[0]]
    with jax.default_device(cards[0]):
        assert device_for(1) == cards[0]
    with pytest.warns(BridgeWarning, match="is on cuda:0, which JAX does not have"):
        assert device_for(0) == cards[0]


@pytest.mark.parametrize(
    ("in_use", "given", "seen"),
    [
        (True, {}, "false"),
        (False, {}, None),
        (True, {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        (True, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
    ],
)
def test_jax_starts_without_reserving_a_card_that_torch_uses(in_use, given, seen, monkeypatch):
    found, find = [], core.find_device

    def starting(wanted):
        found.append(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
        return find(wanted)

    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(core, "find_device", starting)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: in_use)
    JittableModule(mlp())
    assert found == [seen] and os.environ == given


def test_a_result_on_a_card_is_copied_before_jax_may_reuse_its_memory(monkeypatch):
    waited = []
    stream = types.SimpleNamespace(synchronize=lambda: waited.append(True))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(convert, "_home", lambda sharding: "meta")
    array = jax.device_put(np.ones(4, np.float32))
    assert convert.to_torch(array, torch.device("meta")).is_meta and waited == [True]
