"""Random masks, read as formulas, against the squares that eager PyTorch builds."""

import random

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda
from kernel_cases import attention_of, graph_of

from torch_bridge.capture.values import Evaluator
from torch_bridge.kernels.formula import COLUMN, ROW, SCORES, evaluate
from torch_bridge.ops.fused_attention import fused_attention
from torch_bridge.passes.attention import fuse_attention
from torch_bridge.targets import TARGETS

N, BLOCKS = 12, (4, 3)
LOWEST = torch.finfo(torch.float32).min
# By the kind of their result. The letters are those of the kinds of their arguments.
MAKERS = {
    "i": [
        ("", "torch.arange(N)[:, None]"),
        ("", "torch.arange(3, N + 3)[None]"),
        ("", "ids[:, None, :, None]"),
        ("", "ids[:, None, None, :]"),
        ("ii", "({} - {})"),
        ("i", "({} + 2)"),
        ("i", "(5 - {}).abs()"),
        ("i", "({} // 3)"),
        ("b", "{}.long()"),
    ],
    "b": [
        ("", "torch.ones(N + 2, N, dtype=torch.bool).triu(-1)[2:]"),
        ("", "(ids > 0)[:, None, None, :]"),
        *[("ii", f"({{}} {sign} {{}})") for sign in ("<", "<=", ">", ">=", "==", "!=")],
        ("i", "({} < 4)"),
        ("f", "({} >= 0)"),
        ("bb", "({} & {})"),
        ("bb", "({} | {})"),
        ("b", "(~{})"),
        ("b", "{}.mT"),
        ("b", "{}.expand(2, 2, N, N).flatten(0, 1).view(2, 2, N, N)"),
        ("b", "{}.expand(2, 1, N, N)[:1].tril(2)"),
        ("bbb", "torch.where({}, {}, {})"),
    ],
    "f": [
        ("", "torch.full((N, N), LOWEST).triu(3)"),
        ("", "bias"),
        ("b", "torch.where({}, 0.0, -torch.inf)"),
        ("b", "((1 - {}.float()) * LOWEST)"),
        ("fb", "{}.expand(2, 2, N, N).masked_fill({}, LOWEST)"),
        ("ff", "({} + {})"),
        ("i", "({} * -0.25)"),
        ("f", "{}.bfloat16().float()"),
        ("f", "{}.clamp(min=LOWEST)"),
    ],
}


def expression(rng, kind, depth):
    arguments, form = rng.choice([m for m in MAKERS[kind] if bool(m[0]) == (depth > 0)])
    return form.format(*(expression(rng, each, rng.randrange(depth)) for each in arguments))


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 500), marks=pytest.mark.sweep)]
)
def test_the_formula_is_the_mask_and_no_tile_with_weight_is_skipped(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        text = expression(rng, rng.choice("bf"), 4)
        torch.manual_seed(seed)
        given = torch.zeros(2, 2, N, 1), (torch.rand(2, N) < 0.3).cumsum(1), torch.randn(2, 1, N)

        def mask_of(ids, bias, text=text):
            return eval(text, globals(), {"ids": ids, "bias": bias})

        try:
            mask = mask_of(*given[1:]).expand(2, 2, N, N)
        except RuntimeError:  # Its parts do not broadcast.
            continue
        body = lambda self, x, *rest: F.scaled_dot_product_attention(x, x, x, mask_of(*rest))  # noqa: E731
        with attention_of("cpu"):
            graph = fuse_attention(graph_of(Lambda(body), *given), (), TARGETS["cpu"])
        (node,) = graph.find_nodes(op="call_function", target=fused_attention)
        leaves = Evaluator(given.__getitem__, lambda: 0)(node.args[3], "")
        leaves = [x[(None,) * (4 - x.ndim)] for x in leaves]
        leaves = [(x.float() if x.is_floating_point() else x).numpy() for x in leaves]
        got, live = jax.jit(lambda x, scoring=node.args[4]: scored(scoring, x))(leaves)
        want = torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask
        weights = [x.softmax(-1).nan_to_num() for x in (torch.tensor(np.array(got)), want)]
        torch.testing.assert_close(*weights, msg=text)
        tiles = weights[1].view(2, 2, -1, BLOCKS[0], N // BLOCKS[1], BLOCKS[1]).amax((1, 3, 5))
        assert not (tiles.numpy() * ~np.array(live)).any(), text


def scored(scoring, leaves):
    places = np.arange(N, dtype=np.int32)
    atoms = {SCORES: np.zeros((2, 2, N, N), np.float32), ROW: places[:, None], COLUMN: places}

    def atom(term):
        return atoms[term] if term in atoms else leaves[term.args[0]]

    scores = evaluate(scoring.formula, atom)
    for term in scoring.visible:
        scores = jax.numpy.where(evaluate(term, atom), scores, -np.inf)
    return scores + atoms[SCORES], scoring.live(leaves, (N, N), BLOCKS)
