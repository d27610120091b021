"""Folders that `load` reads and folders that it refuses. No fixture is written again."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from export_cases import edit_manifest, exported, manifest, matches, without_torch
from helpers import mlp

import torch_bridge as tb
from torch_bridge import BridgeError

FIXTURE = Path(__file__).parent / "format1"
FILES = ["manifest.json", "program0.jax", "weights.safetensors"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "export")


# The fixture's model has a table of 4 x 2, arange(8), that is tied to its head. Its call is
#     rows = table(tokens); total += rows.sum((0, 1)); return Output(head(rows), total.clone())
# with tokens of the shape (batch, length), where batch >= 2 and 2 <= length <= 8.
RUN_FIXTURE = """
jax.devices()  # JAX looks for its plugins.
events = []
sys.addaudithook(lambda event, details: events.append((event, details)))
loaded = tb.load(sys.argv[1])
opened = {str(details[0]) for event, details in events if event == "open"}
data = {name for name in opened if not name.endswith((".py", ".pyc"))}
assert data and all(name.startswith(sys.argv[1]) for name in data), data

table, total = np.arange(8.0).reshape(4, 2), np.zeros(2)
for tokens in (np.array([[0, 1], [2, 3]]), jax.numpy.array([[3, 3, 1]] * 4)):
    result = loaded(tokens)
    total += table[tokens].sum((0, 1))
    np.testing.assert_array_equal(result.logits, table[tokens] @ table.T)
    np.testing.assert_array_equal(result.total, total)
assert "pickle.find_class" not in dict(events) and not jax.config.jax_enable_x64
print(type(result).__name__, *loaded.params, *loaded.buffers)
"""


@pytest.mark.slow
def test_format_1_runs_without_torch_and_reads_only_its_folder():
    assert without_torch(RUN_FIXTURE, FIXTURE.resolve()) == "Output table.weight total\n"


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_a_stored_export_runs_also_with_its_keys_sorted(tmp_path, name):
    folder = shutil.copytree(FIXTURE.with_name(name), tmp_path / name)
    (folder / FILES[0]).write_text(json.dumps(manifest(folder), sort_keys=True, indent=8))
    table, tokens = np.arange(8.0).reshape(4, 2), np.array([[0, 1], [2, 3]])
    result = tb.load(folder)(tokens)
    np.testing.assert_array_equal(result.logits, table[tokens] @ table.T)
    np.testing.assert_array_equal(result.total, table.sum(0))


def test_loading_unpickles_nothing(folder, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    for want in ((1, 0), (0, 1)):
        loaded = tb.load(folder, cache_dir=folder.parent / "cache")
        assert loaded(np.ones((2, 2), int)).total.tolist() == [8, 12]
        assert (loaded.stats.compiles, loaded.stats.disk_hits) == want


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_named(folder, name):
    file = folder / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(BridgeError, match=f"{name} is truncated"):
        tb.load(folder)
    file.unlink()
    with pytest.raises(BridgeError, match=f"{name} is missing"):
        tb.load(folder)


@pytest.mark.parametrize("name", FILES[1:])
def test_a_changed_byte_is_noticed(folder, name):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(BridgeError, match=f"{name} is damaged"):
        tb.load(folder)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"format_version": 3}, "format 3, newer than format 2.*Upgrade"),
        ({"format_version": "1"}, "format version is '1'"),
        ({"kind": "other"}, "not the manifest of"),
        ({"programs": None}, "manifest .* is damaged"),
        ({"state": {"absent": "param"}}, "manifest .* is damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(folder, entries, message):
    edit_manifest(folder, **entries)
    with pytest.raises(BridgeError, match=message):
        tb.load(folder)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_nothing_outside_the_folder_is_read(folder, way):
    outside = (folder / FILES[2]).rename(folder.parent / FILES[2])
    (folder / "link").symlink_to(outside)
    name = {"relative": f"../{FILES[2]}", "absolute": str(outside), "link": "link"}[way]
    files = manifest(folder)["files"]
    edit_manifest(folder, weights=name, files=files | {name: files[FILES[2]]})
    with pytest.raises(BridgeError, match="leads outside the export"):
        tb.load(folder)


def test_a_wrong_platform_is_named(tmp_path):
    with pytest.raises(BridgeError, match=r"for the platforms \['cuda', 'tpu'\], not for 'cpu'"):
        exported(tmp_path, mlp(), torch.ones(2, 4), platforms=("cuda", "tpu"))


def test_a_path_or_a_device_that_does_not_exist_is_named(folder):
    with pytest.raises(BridgeError, match=r"no export at .*absent"):
        tb.load(folder / "absent")
    with pytest.raises(BridgeError, match="None is not the path"):
        tb.load(None)
    for device in ("npu", "cpu:99", 3):
        with pytest.raises(BridgeError, match=str(device)):
            tb.load(folder, device=device)


def test_an_export_runs_on_the_given_device(tmp_path):
    model, x = mlp(), torch.randn(2, 4)
    exported(tmp_path, model, x)
    for device in (jax.devices()[3], "cpu:3"):
        loaded = tb.load(tmp_path, device=device)
        matches(loaded, model, x)
        assert loaded(jax.numpy.ones((2, 4))).devices() == {jax.devices()[3]}
