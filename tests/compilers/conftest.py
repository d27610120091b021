"""These tests compile for chips that are not there. `./run compilers` runs them."""

import functools
import os

import pytest

from torch_bridge.planning.chips import find_machine
from torch_bridge.planning.compilers import COMPILERS, SAFEGUARDS
from torch_bridge.planning.devices import absent_devices


@pytest.fixture(params=["v5e", "h100"])
def target(request):
    platform = find_machine(request.param).chip.platform
    if not SAFEGUARDS.items() <= os.environ.items():
        pytest.skip("the compilers are loaded only under scripts/with_compilers")
    if not COMPILERS[platform].is_installed():
        pytest.skip(f"the {platform.upper()} compiler is not installed")
    return request.param


@pytest.fixture(scope="session")
def devices_of():
    return functools.cache(lambda name: absent_devices(find_machine(name)))


@pytest.fixture
def device(target, devices_of):
    return devices_of(target)[0]
