"""save_pretrained writes what transformers writes, and gathers nothing."""

import pytest
import torch
import transformers
from checkpoints import Causal, both, is_hollow, mixtral, same_folder, saved, t5, tiny, weightless
from helpers import mlp, same

from torch_bridge import BridgeError, JittableModule
from torch_bridge.pretrained import saving


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (mixtral, {"max_shard_size": "6KB", "variant": "ema"}),
        (mixtral, {"save_original_format": False, "safe_serialization": True}),
        (lambda: t5().bfloat16(), {}),
        (lambda: t5(own_head=True), {"max_shard_size": 5000}),
        (tiny, {"state_dict": {"count": torch.tensor(3), "none": torch.ones(0, 2)}}),
    ],
)
def test_the_folder_is_that_of_transformers(build, options, tmp_path):
    model = build()
    fast, reference = both(type(model), saved(model, tmp_path / "source"))
    same_folder(saved(fast, tmp_path / "a", **options), saved(reference, tmp_path / "b", **options))
    assert is_hollow(fast)


@pytest.mark.parametrize("sizes", [("4KB", "1GB"), ("1GB", "4KB"), ("4KB", "8KB")])
def test_saving_over_the_folder_that_was_loaded(sizes, tmp_path):
    folder = saved(tiny(), tmp_path / "a", max_shard_size=sizes[0])
    fast, reference = both(Causal, folder)
    fast.params["lm_head.weight"] *= 2
    reference.lm_head.weight.data = reference.lm_head.weight.data * 2
    want = saved(reference, tmp_path / "b", max_shard_size=sizes[1])
    for place in (folder, want):
        (place / "tokenizer.json").write_text("{}")
    same_folder(saved(fast, folder, max_shard_size=sizes[1]), want)


def test_a_save_that_fails_leaves_the_folder(tmp_path, monkeypatch):
    def full(slot):
        raise OSError("No space left on device")

    fast, reference = both(Causal, saved(tiny(), tmp_path / "a"))
    with pytest.raises(BridgeError, match="is a file"):
        fast.save_pretrained(tmp_path / "a" / "config.json")
    with pytest.raises(BridgeError, match="no values to save"):
        JittableModule(weightless(reference)).save_pretrained(tmp_path / "a")
    fast.save_pretrained(tmp_path / "not written", False)
    with monkeypatch.context() as patch, pytest.raises(BridgeError, match="No space"):
        patch.setattr(saving, "gathered", full)
        fast.save_pretrained(save_directory=tmp_path / "a", max_shard_size="4KB")
    assert not (tmp_path / "not written").exists()
    same_folder(tmp_path / "a", saved(reference, tmp_path / "b"))
    same_folder(saved(fast, tmp_path / "a"), tmp_path / "b")


def test_a_method_of_the_users_own_sees_the_values(tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder):
            return self.lm_head.weight

    fast, reference = both(Mine, saved(tiny(), tmp_path))
    same(fast.save_pretrained(tmp_path), reference.lm_head.weight)
    assert not hasattr(JittableModule(mlp()), "save_pretrained")
