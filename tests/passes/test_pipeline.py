"""Passes by name: skipped, dumped, inside branches and loops, and checked."""

import pytest
import torch
from graph_checker import InvalidGraph
from helpers import Lambda, agree, mlp, pair
from torch import nn

from torch_bridge import BridgeError, JittableModule, verify
from torch_bridge.__main__ import main
from torch_bridge.ir.graph import Spec, expect, output_node
from torch_bridge.passes import pipeline
from torch_bridge.passes.pipeline import PASSES, Pass

aten = torch.ops.aten
ON_CPU = """
    simplify shared_heads used_rows attention batch_norm channels_last products hoist live_rows
    rounding widening
"""

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def steps(monkeypatch):
    """The names of the passes that ran."""
    seen = []
    watchers = [*pipeline.observers, lambda name, graph: seen.append(name)]
    monkeypatch.setattr(pipeline, "observers", watchers)
    return seen


def network():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("skipped", [(), *ON_CPU.split(), list(PASSES)], ids=str)
def test_any_pass_can_be_left_out(skipped, steps):
    agree(*pair(network(), skip_passes=skipped), torch.randn(2, 2, 4, 4))
    skipped = [skipped] if isinstance(skipped, str) else skipped
    assert steps == ["captured", *(name for name in ON_CPU.split() if name not in skipped)]


@pytest.mark.parametrize("wrong", ["simplfy", ["hoist", 3], 3, 2.5, [["hoist"]]], ids=str)
def test_an_unknown_pass_is_refused_with_the_known_ones(wrong):
    with pytest.raises(BridgeError, match=r"skip_passes names.*simplify, shared_heads"):
        JittableModule(mlp(), skip_passes=wrong)


def test_the_command_lists_the_passes_in_order(capsys):
    assert main(["passes"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[::2]] == list(PASSES)
    assert "channels_last (cpu)" in lines


def test_each_graph_is_dumped_after_each_pass(tmp_path):
    fast = JittableModule(network(), dump_passes=tmp_path / "dumps")
    for batch in (1, 2):
        fast.lower(torch.randn(batch, 2, 4, 4))
    assert sorted(folder.name for folder in (tmp_path / "dumps").iterdir()) == ["graph0", "graph1"]
    files = sorted((tmp_path / "dumps" / "graph1").iterdir())
    texts = {file.stem.partition("-")[2]: file.read_text() for file in files}
    assert list(texts) == ["captured", *ON_CPU.split()]
    assert "batch_norm" in texts["used_rows"] and "native_batch_norm" not in texts["batch_norm"]
    assert "shape=(2, 3)" in texts["rounding"]


def test_a_dump_needs_a_folder(tmp_path):
    with pytest.raises(BridgeError, match="is not the path"):
        JittableModule(mlp(), dump_passes=True)
    (tmp_path / "file").touch()
    with pytest.raises(BridgeError, match="dump_passes needs a folder"):
        JittableModule(mlp(), dump_passes=tmp_path / "file" / "dumps")(torch.randn(4))


def rounded(x):
    return x + 2.0**23 - 2.0**23


def in_branch(m, x):
    return torch.cond(x.sum() > 0, rounded, torch.neg, (x,))


def in_loop(m, x):
    count = torch.tensor(0)
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, rounded(x * 1.5)), (count, x))


@pytest.mark.parametrize("body", [in_branch, in_loop])
def test_passes_enter_branches_and_loops(body, tmp_path):
    """Without the pass `rounding` in there, XLA would not round."""
    fast, x = JittableModule(Lambda(body), strict=True, dump_passes=tmp_path), torch.rand(4) + 1
    got = fast(x)
    want = rounded(x) if body is in_branch else rounded(rounded(x * 1.5) * 1.5)
    assert torch.equal(got if body is in_branch else got[1], want)
    assert "    %barrier" in max((tmp_path / "graph0").iterdir()).read_text()


def test_equal_work_on_weights_becomes_one_input():
    module = Lambda(lambda m, x: x * m.w.exp() + m.w.exp(), w=nn.Parameter(torch.randn(3)))
    fast, x = JittableModule(module, skip_passes="simplify"), torch.randn(3)
    agree(fast, module, x)
    assert len(fast.lower(x).in_avals[0]) == 2


def replace_pass(monkeypatch, change):
    def run(graph, weights):
        change(graph, {node.target: node for node in graph.nodes})
        return graph

    monkeypatch.setitem(PASSES, "used_rows", Pass(run))


def test_verify_names_the_pass_behind_a_wrong_result(monkeypatch):
    def wrong(graph, nodes):
        nodes[aten.tanh.default].target = aten.sin.default

    replace_pass(monkeypatch, wrong)
    report = verify(mlp(), torch.randn(2, 4))
    assert not report and "skip_passes='used_rows'" in report.notes[0]


def _other_shape(graph, nodes):
    nodes[aten.sin.default].meta["spec"] = Spec((3,), torch.float32)


FAULTS = {
    "has the shape": _other_shape,
    "has no spec": lambda graph, nodes: nodes[aten.sin.default].meta.pop("spec"),
    "has no rule": lambda graph, nodes: setattr(nodes[aten.sin.default], "target", print),
    "a guard is gone": lambda graph, nodes: graph.erase_node(nodes[expect]),
    "outputs have changed": lambda graph, nodes: setattr(output_node(graph), "args", ([],)),
    "reads an input": lambda graph, nodes: nodes["input"].meta.update(source=7),
    "used before": lambda graph, nodes: nodes[aten.sin.default].prepend(nodes[aten.cos.default]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_checker_names_a_pass_that_breaks_the_graph(fault, monkeypatch):
    replace_pass(monkeypatch, FAULTS[fault])
    fast = JittableModule(Lambda(lambda m, x: x.sin().cos() if x[0] > 0 else x))
    with pytest.raises(InvalidGraph, match=f"after the pass 'used_rows'.*{fault}"):
        fast(torch.ones(2))
