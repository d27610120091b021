"""Compiled programs on disk: what hits, what never does, and what a fault of the folder costs."""

import errno
import json
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import Lambda, agree, as_torch, grads, mlp, pair, same, same_state
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule
from torch_bridge.xla import cache_folder, disk_cache
from torch_bridge.xla.cache_folder import CacheFolder

HIT, MISS = (0, 1), (1, 0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@torch.no_grad()
def call(folder, model=None, x=None, **options):
    """The compiles and the disk hits of a new wrapper's call, whose result is eager's."""
    fast, reference = pair(mlp() if model is None else model, cache_dir=folder, **options)
    agree(fast, reference, torch.randn(2, 4) if x is None else x)
    return fast.stats.compiles, fast.stats.disk_hits


def entries(folder):
    return sorted(folder.glob("*.program"))


def start(script, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
    )  # fmt: skip


# Hits

SECOND_PROCESS = """
import json, jax.numpy as jnp, numpy as np, torch
from torch import nn
from torch_bridge import JittableModule

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
fast = JittableModule(model)
with torch.no_grad():
    for rows, make in ((2, jnp.ones), (5, torch.ones)):
        np.testing.assert_allclose(fast(make((rows, 4))), model(torch.ones(rows, 4)), atol=1e-5)
print(json.dumps([fast.stats.compiles, fast.stats.disk_hits]))
"""


@pytest.mark.slow
def test_a_second_process_hits_with_the_other_frameworks_arrays_and_other_weights(folder):
    assert call(folder, x=torch.randn(2, 4)) == MISS
    JittableModule(mlp(), cache_dir=folder)(jnp.ones((5, 4)))
    output, _ = start(SECOND_PROCESS, TORCH_BRIDGE_CACHE_DIR=str(folder)).communicate()
    assert json.loads(output) == [0, 2]


def test_other_weights_hit_although_work_on_them_is_done_ahead(folder):
    def model():
        made = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
        made[1].running_mean.normal_()
        return made.eval()

    assert [call(folder, model(), torch.randn(1, 2, 4, 4)) for _ in range(2)] == [MISS, HIT]


def test_programs_with_state_and_gradients_hit(folder):
    counts = []
    for _ in range(2):
        fast, reference = pair(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), cache_dir=folder)
        x = torch.randn(5, 4)
        for module in (fast, reference):
            module(x)[0].sum().backward()
        same(grads(fast), grads(reference))
        same_state(fast, reference)
        counts.append((fast.stats.compiles, fast.stats.disk_hits))
    assert counts == [(2, 0), (0, 2)]


def test_a_program_that_was_read_still_donates_and_checks(folder):
    def forward(self, index):
        return self.total.add_(self.table(index).sum()) * 1

    for want in (MISS, HIT):
        model = Lambda(forward, table=nn.Embedding(3, 2), total=nn.Buffer(torch.zeros(4)))
        fast = JittableModule(model, cache_dir=folder)
        fast(jnp.array([1]))
        before = fast.buffers["total"]
        same(as_torch(fast(jnp.array([1]))), 2 * model.table.weight[1].sum().expand(4))
        assert before.is_deleted()
        with pytest.raises(IndexError):
            fast(jnp.array([3]))
        assert (fast.stats.compiles, fast.stats.disk_hits) == want


def test_a_program_on_a_mesh_hits(folder):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    assert [call(folder, mesh=mesh, sharding="data") for _ in range(2)] == [MISS, HIT]


def test_the_option_comes_before_the_variable(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_BRIDGE_CACHE_DIR", str(folder))
    assert [call(None), call(None), call(""), call(tmp_path / "other")] == [MISS, HIT, MISS, MISS]


def test_no_setting_of_jax_changes(folder):
    before = dict(jax.config.values)
    assert [call(folder), call(folder)] == [MISS, HIT]
    jax.jit(lambda x: x * 3)(1.0)
    assert jax.config.values == before and len(entries(folder)) == 1


# Misses


def test_edited_code_and_config_miss(folder):
    def scaled(self, x):
        return x * self.factor

    def shifted(self, x):
        return x + self.factor

    models = [(scaled, 2.0), (scaled, 3.0), (shifted, 3.0), (scaled, 2.0)]
    assert [call(folder, Lambda(f, factor=n)) for f, n in models] == [MISS, MISS, MISS, HIT]


@pytest.mark.parametrize(
    "options",
    [
        {"checks": False},
        {"extra_jit_args": {"compiler_options": {"xla_cpu_enable_fast_min_max": True}}},
    ],
    ids=["checks", "compiler option"],
)
def test_another_option_misses(folder, options):
    model, x = nn.Embedding(3, 2), torch.tensor([1])
    assert call(folder, model, x) == MISS
    assert [call(folder, model, x, **options) for _ in range(2)] == [MISS, HIT]


def test_a_program_runs_on_the_device_that_is_asked_for(folder):
    """Newer releases of JAX share an entry among devices of one kind."""
    model, hits = nn.Embedding(3, 2), []
    for number in (0, 1, 1):
        fast = JittableModule(model, cache_dir=folder, device=f"cpu:{number}")
        result = fast(np.array([1]))
        assert result.devices() == {jax.devices()[number]}
        assert np.array_equal(result, model.weight[1:2].detach())
        hits.append(fast.stats.disk_hits)
    assert hits == [0, 0, 1] or (jax.__version_info__ >= (0, 11) and hits == [0, 1, 1])


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (jax, "__version__", "99.0"),
        (disk_cache, "_versions", lambda: ["99.0", "99.0"]),
        (disk_cache, "_processor", lambda: ["another"]),
        (disk_cache, "FORMAT", cache_folder.FORMAT + 1),
    ],
    ids=["jax", "libraries", "processor", "format"],
)
def test_another_version_misses(folder, monkeypatch, owner, name, value):
    assert call(folder) == MISS
    monkeypatch.setattr(owner, name, value)
    assert call(folder) == MISS and len(entries(folder)) == 2


def test_an_entry_begins_with_its_format(folder):
    call(folder)
    assert entries(folder)[0].read_bytes().startswith(b"torch_bridge cache 1\n")


@torch.library.custom_op("bridge_cache_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_a_program_that_calls_the_host_is_not_stored(folder):
    with pytest.warns(BridgeWarning, match="on the host"):
        assert call(folder, Lambda(lambda self, x: double(x) + 1)) == MISS
    assert entries(folder) == []


# Faults


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_costs_a_warning_and_is_replaced(folder, damage):
    call(folder)
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(BridgeWarning, match="is damaged"):
        assert call(folder) == MISS
    assert call(folder) == HIT


def test_an_entry_under_another_name_is_not_run(folder):
    for function in (nn.Tanh(), nn.Sigmoid()):
        call(folder, function)
    first, second = entries(folder)
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    with pytest.warns(BridgeWarning, match="is damaged"):
        assert call(folder, nn.Tanh()) == MISS


def test_an_entry_that_xla_rejects_costs_a_warning(folder):
    call(folder)
    CacheFolder(folder, 2**20).write(entries(folder)[0].stem, b"no program")
    with pytest.warns(BridgeWarning, match="disk cache"):
        assert call(folder) == MISS
    assert call(folder) == HIT


@pytest.mark.parametrize(("code", "step"), [(errno.EROFS, "open"), (errno.ENOSPC, "replace")])
def test_a_read_only_or_full_disk_costs_a_warning_and_still_hits(folder, monkeypatch, code, step):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    call(folder)
    monkeypatch.setattr(os, step, fail)  # Permissions would not stop a test that runs as root.
    monkeypatch.setattr(os, "utime", fail)
    assert call(folder) == HIT
    with pytest.warns(BridgeWarning, match=os.strerror(code)):
        assert call(folder, nn.Tanh()) == MISS
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_the_folders_place_costs_a_warning(folder):
    folder.write_text("mine")
    with pytest.warns(BridgeWarning, match="disk cache"):
        assert call(folder) == MISS
    assert folder.read_text() == "mine"


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_trusted(folder, mode):
    call(folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(mode)
    with pytest.warns(BridgeWarning, match="other users can write to the folder"):
        assert [call(folder), call(folder, nn.Tanh())] == [MISS, MISS]
    assert len(entries(folder)) == 1


def test_an_entry_that_others_can_write_to_is_replaced(folder):
    call(folder)
    entries(folder)[0].chmod(0o666)
    with pytest.warns(BridgeWarning, match="not trusted"):
        assert call(folder) == MISS
    assert call(folder) == HIT


def test_settings_that_make_no_sense_are_errors(folder, monkeypatch):
    with pytest.raises(BridgeError, match="cache_dir=True"):
        call(True)
    monkeypatch.setenv("TORCH_BRIDGE_CACHE_MAX_BYTES", "1 GB")
    with pytest.raises(BridgeError, match="TORCH_BRIDGE_CACHE_MAX_BYTES"):
        call(folder)


# Size


def test_the_entry_that_was_used_longest_ago_makes_room(folder):
    cache, (a, b, c) = CacheFolder(folder, 2500), (letter * 64 for letter in "abc")
    (folder / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate((a, b)):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.program", (age, age))
    cache.read(a)
    cache.write(c, bytes(1000))
    assert [entry.stem for entry in entries(folder)] == [a, c] and (folder / "notes.txt").exists()


def test_the_variable_bounds_the_size(folder, monkeypatch):
    call(folder)
    limit = entries(folder)[0].stat().st_size * 3 // 2
    monkeypatch.setenv("TORCH_BRIDGE_CACHE_MAX_BYTES", str(limit))
    assert [call(folder, x=torch.randn(3, 4)) for _ in range(2)] == [MISS, HIT]
    assert len(entries(folder)) == 1
    monkeypatch.setenv("TORCH_BRIDGE_CACHE_MAX_BYTES", "10")
    with pytest.warns(BridgeWarning, match="exceed the limit of 10"):
        assert call(folder) == MISS


# Several processes. They use the folder alone, which needs neither torch nor JAX.

WRITER = """
import os, pathlib, signal, sys
from torch_bridge.xla.cache_folder import CacheFolder

folder, key = pathlib.Path(sys.argv[1]), sys.argv[2]
cache = CacheFolder(folder, int(sys.argv[3]))
payload = cache.read(key)
print("ready", flush=True)
if sys.stdin.readline() == "die\\n":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(payload) // 2,) * 2)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The kernel now kills it in mid-write.
for turn in range(300):
    for name in (f"{turn % 5:064}", key):
        cache.write(name, payload)
        assert cache.read(name) in (payload, None)
"""


def writer(folder):
    (entry,) = entries(folder)
    process = start(WRITER, folder, entry.stem, 3 * entry.stat().st_size)
    assert process.stdout.readline() == "ready\n"
    return process


def test_racing_processes_leave_a_usable_cache(folder):
    call(folder)
    processes = [writer(folder), writer(folder)]
    for process in processes:
        print("go", file=process.stdin, flush=True)
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0, 0]
    assert call(folder) == HIT
    assert sorted(folder.iterdir()) == entries(folder) and len(entries(folder)) <= 3


def test_a_process_killed_while_writing_leaves_a_usable_cache(folder):
    call(folder)
    process = writer(folder)
    process.communicate("die\n")
    assert process.returncode == -signal.SIGXFSZ
    (partial,) = folder.glob("*.partial")
    assert partial.stat().st_size > 0 and len(entries(folder)) == 1
    assert [call(folder), call(folder, nn.Tanh())] == [HIT, MISS] and partial.exists()
    os.utime(partial, (0, 0))
    assert call(folder, nn.Sigmoid()) == MISS and not partial.exists()
