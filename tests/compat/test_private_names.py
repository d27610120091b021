"""A new release of torch or JAX may drop a private API. These tests name the one that is gone."""

import ast
import operator
import pkgutil
from pathlib import Path

import jax
import pytest
import torch
import transformers

import torch_bridge
from torch_bridge import BridgeError, compat
from torch_bridge.compat import (  # noqa: F401
    jax_private,
    jax_tracers,
    safetensors_private,
    torch_higher_order,
    torch_private,
    torch_quantized,
    torch_symbolic,
    torch_transforms,
    transformers_batching,
    transformers_private,
)

PACKAGE = Path(torch_bridge.__file__).parent


@torch.library.custom_op("compat_tests::same", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


EXAMPLES = {
    "AutoClass": lambda: transformers.AutoModel,
    "CustomOp": lambda: custom,
    "forward_ad": lambda: torch.autograd.forward_ad,
    "Lowered": lambda: jax.jit(lambda: 0).lower(),
    "Module": torch.nn.Module,
    "Node": lambda: torch.ones(1, requires_grad=True).sin().grad_fn,
    "Overload": lambda: torch.ops.aten.sin.default,
    "Packet": lambda: torch.ops.aten.sin,
    "PreTrainedModel": lambda: transformers.PreTrainedModel,
    "Storage": lambda: torch.ones(1).untyped_storage(),
    "Tensor": lambda: torch.ones(1),
}


@pytest.mark.parametrize("name", sorted(compat.NAMES))
def test_the_installed_release_has_the_name(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", sorted(compat.MEMBERS))
def test_the_installed_release_has_the_member(name):
    kind, _, path = name.partition(".")
    *steps, last = path.split(".")
    owner = EXAMPLES[kind]()
    assert hasattr(operator.attrgetter(".".join(steps))(owner) if steps else owner, last)


def test_a_dropped_name_fails_only_when_used_and_says_which():
    dropped = compat.private("torch._C:_no_such_function", optional=True)
    with pytest.raises(BridgeError, match=r"torch\._C:_no_such_function.*Upgrade"):
        dropped(1)


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _foreign_private_names(tree):
    """Private parts of imports from torch and JAX, and of dotted names that start at them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for path in paths:
            root, *parts = path.split(".")
            if root in ("torch", "jax", "jnp", "lax", "nn", "fx") and parts[:1] != ["ops"]:
                yield from (path for part in parts if _is_private(part))


@pytest.mark.slow
def test_private_apis_are_named_in_one_folder():
    members = {name.split(".")[1] for name in compat.MEMBERS}
    found = []
    for file in PACKAGE.rglob("*.py"):
        if file.parent.name != "compat":
            tree = ast.parse(file.read_text())
            found += [(file.name, path) for path in _foreign_private_names(tree)]
            found += [
                (file.name, ast.unparse(node))
                for node in ast.walk(tree)
                if isinstance(node, ast.Attribute) and node.attr in members
                # The wrapper is a module itself, and overrides or passes on some of these.
                if not ast.unparse(node).startswith("self.")
            ]
    assert not found
