"""Calls of a loaded export: arguments, results, state, random numbers and errors."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from export_cases import exported, matches
from helpers import Lambda, as_torch, mlp, same
from torch import nn

import torch_bridge as tb
from torch_bridge import BridgeError

X = torch.linspace(-1, 1, 8).reshape(2, 4)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Summary:
    mean: torch.Tensor
    label: str


class Affine(nn.Module):
    def forward(self, x, terms, power=1):
        return x**power * terms["scale"] + terms["shifts"][0]


@pytest.fixture(scope="module")
def affine(tmp_path_factory):
    terms = {"scale": torch.ones(4), "shifts": [torch.tensor(1, dtype=torch.int32)]}
    return exported(tmp_path_factory.mktemp("affine"), Affine(), X, terms, kwargs={"power": 2})


TERMS = {"shifts": [np.int32(3)], "scale": np.arange(4, dtype=np.float32)}


def test_arguments_go_by_position_or_name_as_jax_or_numpy_arrays(affine):
    want = X**2 * torch.arange(4) + 3
    same(as_torch(affine(X.numpy(), TERMS, 2)), want)
    same(as_torch(affine(terms=TERMS, x=jnp.array(X.numpy()))), want)
    same(as_torch(affine(X.double().numpy(), TERMS | {"shifts": (3,)})), want)
    assert affine.stats.compiles == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((3, 4))}, r"x has the shape \(3, 4\), but the export takes \(2, 4\)"),
        ({"x": np.ones(8)}, r"x has the shape \(8,\)"),
        ({"x": np.ones((2, 4), int)}, "x has the dtype int64, but the export takes float32"),
        ({"x": "text"}, "x has to be a JAX or NumPy array"),
        ({"power": 3}, "power is fixed to 2"),
        ({"other": 1}, "'other' was not among"),
        ({"terms": {"shifts": [3]}}, r"terms\['scale'\] is missing"),
        ({"terms": TERMS | {"shifts": [2**40]}}, "may not hold"),
        ({"terms": TERMS | {"shifts": [1, 2]}}, "list of 1 items"),
    ],
)
def test_a_wrong_argument_is_named(affine, change, message):
    with pytest.raises(BridgeError, match=message):
        affine(**{"x": X.numpy(), "terms": TERMS} | change)


def test_results_keep_their_structure_and_field_names(tmp_path):
    def forward(self, x):
        pair = Pair(x.min(), x.argmax())
        return {
            "pair": pair,
            "summary": Summary(x.mean(), "a"),
            "top": x.max(1),
            3: [None, -np.inf],
        }

    got = exported(tmp_path, Lambda(forward), X)(X.numpy())
    assert list(got) == ["pair", "summary", "top", 3] and got[3] == [None, -np.inf]
    same((as_torch(got["pair"].low), as_torch(got["pair"].high)), (X.min(), X.argmax()))
    same((as_torch(got["summary"].mean), got["summary"].label), (X.mean(), "a"))
    same(as_torch(got["top"].indices), X.max(1).indices)
    assert len(jax.tree.leaves(got["summary"])) == 2


def test_state_is_kept_and_donated(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    loaded = exported(tmp_path, model, torch.randn(5, 4))
    for _ in range(3):
        before = loaded.buffers["1.running_mean"]
        address = before.unsafe_buffer_pointer()
        matches(loaded, model, torch.randn(5, 4))
        assert before.is_deleted()
        assert loaded.buffers["1.running_mean"].unsafe_buffer_pointer() == address
    same({k: as_torch(v) for k, v in loaded.buffers.items()}, dict(model.named_buffers()))
    assert tb.load(tmp_path).buffers["1.num_batches_tracked"].item() == 0


def test_assigned_state_is_kept_and_results_outlive_it(tmp_path):
    def forward(self, x):
        self.hidden = torch.tanh(self.hidden + x)
        return self.hidden

    model = Lambda(forward, hidden=nn.Buffer(torch.zeros(2, 4)))
    loaded = exported(tmp_path, model, X)
    got = [loaded(X.numpy()), loaded(X.numpy()), loaded(loaded.buffers["hidden"])]
    same([*map(as_torch, got)], [model(X), model(X), model(model.hidden)])


def test_a_buffer_that_is_assigned_and_never_read_is_state(tmp_path):
    def forward(self, x):
        self.last = x.sum(0)
        return -x

    loaded = exported(tmp_path, Lambda(forward, last=nn.Buffer(torch.zeros(4))), X)
    loaded(X.numpy())
    same(as_torch(loaded.buffers["last"]), X.sum(0))


def test_a_plain_attribute_is_no_state_unless_some_size_reads_it(tmp_path):
    def forward(self, x):
        if x.shape[0] == 1:
            return x + self.last
        self.last = x.sum(0)
        return -x

    model = Lambda(forward, last=torch.zeros(4))
    same(as_torch(jax.jit(exported(tmp_path, model, X))(X.numpy())), -X)
    with pytest.raises(BridgeError, match="Register it as a buffer"):
        exported(tmp_path, model, X, dynamic_shapes=[{0: "batch"}])


def test_exporting_leaves_the_model_as_it_was(tmp_path):
    model = nn.BatchNorm1d(4)
    tb.JittableModule(model).export(tmp_path, (X,))
    same(dict(model.state_dict()), dict(nn.BatchNorm1d(4).state_dict()))


def test_an_index_out_of_range_raises_and_leaves_the_state(tmp_path):
    def forward(self, index):
        return self.table(index) * self.calls.add_(1)

    model = Lambda(forward, table=nn.Embedding(3, 2), calls=nn.Buffer(torch.zeros(())))
    loaded = exported(tmp_path, model, torch.tensor([0]))
    with pytest.raises(IndexError, match=r"7.*test_calling\.py:\d+"):
        loaded(np.array([7]))
    matches(loaded, model, torch.tensor([2]))


def test_an_argument_that_the_model_writes_to_is_left_alone(tmp_path):
    model, given = Lambda(lambda self, x: x.mul_(2)), X.numpy().copy()
    same(as_torch(exported(tmp_path, model, X.clone())(given)), X * 2)
    np.testing.assert_array_equal(given, X)


def test_a_branch_that_the_example_did_not_take_is_an_error(tmp_path):
    model = Lambda(lambda self, x: x + 1 if x.sum() > 1 else x - 1)
    loaded = exported(tmp_path, model, X + 1)
    matches(loaded, model, X + 2)
    with pytest.raises(BridgeError, match=r"test_calling\.py:\d+ depends on the value"):
        loaded(X.numpy())
    with pytest.raises(BridgeError, match="strict=True"):
        tb.JittableModule(model, strict=True).export(tmp_path, (X,))


def test_an_operator_with_a_rule_of_the_users_is_exported(tmp_path):
    @torch.library.custom_op("bridge_export_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)
    tb.register_rule(halve)(lambda x: x / 2)
    model = Lambda(lambda self, x: halve(x))
    matches(exported(tmp_path, model, X), model, X)


def test_cond_keeps_both_branches(tmp_path):
    model = Lambda(lambda self, x: torch.cond(x.sum() > 1, torch.sin, torch.cos, (x,)))
    loaded = exported(tmp_path, model, X)
    same([as_torch(loaded(x.numpy())) for x in (X, X + 1)], [X.cos(), (X + 1).sin()])


def test_a_random_model_takes_a_key(tmp_path):
    loaded, x = exported(tmp_path, nn.Dropout(), torch.ones(64)), np.ones(64)
    first, again, other = (loaded(x, rng=jax.random.key(seed)).tolist() for seed in (0, 0, 1))
    assert first == again != other and set(first) == {0, 2}
    with pytest.raises(BridgeError, match="rng="):
        loaded(x)


def test_a_mesh_of_the_callers_or_the_wrappers_makes_no_difference(tmp_path):
    model, mesh = mlp(), jax.sharding.Mesh(jax.devices()[:2], ("data",))
    with jax.set_mesh(mesh):
        tb.JittableModule(model, mesh=mesh, sharding="fsdp").export(tmp_path, (X,))
        got = tb.load(tmp_path)(X.numpy())
    same(as_torch(got), model(X))


def test_an_export_without_state_runs_inside_jit_and_vmap(tmp_path):
    model = mlp()
    loaded = exported(tmp_path / "pure", model, X)
    same(as_torch(jax.jit(lambda x: loaded(x) * 2)(X.numpy())), model(X) * 2)
    several = torch.randn(3, 2, 4)
    same(as_torch(jax.vmap(loaded)(several.numpy())), model(several))
    with pytest.raises(BridgeError, match="holds no derivatives"):
        jax.grad(lambda x: loaded(x).sum())(X.numpy())
    with pytest.raises(BridgeError, match="changes its state"):
        jax.jit(exported(tmp_path / "stateful", nn.BatchNorm1d(4), X))(X.numpy())
