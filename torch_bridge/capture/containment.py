"""Keeps a capture from leaving a mark: on random generators, or as tensors without data."""

import contextlib
import functools
import gc
import logging
import random
import secrets
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.values import depends_on_data
from torch_bridge.capture.witness import Witness
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.signature.hidden import hidden_state
from torch_bridge.signature.surroundings import Surroundings

_DRAWS = {"random", *random.__all__, *np.random.__all__}
_SEEDS = {"seed", "manual_seed", "set_state", "set_rng_state"}


def _rewinder(generator: Any) -> Callable[[], None] | None:
    """What puts a generator of Python's or NumPy's back to where it is now."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return None


@contextlib.contextmanager
def generators_restored(witness: Witness) -> Iterator[torch.Tensor]:
    """Yields the state of torch's generator. Refuses code that uses any other, or sets the seed."""
    generator, around = torch.default_generator, witness.surroundings
    named: list[tuple[Any, Any]] = [(random._inst, _DRAWS), (np.random.mtrand._rand, _DRAWS)]  # type: ignore[attr-defined]
    named += [(value, around.names_of(value)) for value, _ in around.hidden if _rewinder(value)]
    others = [(value, names, hidden_state(value), _rewinder(value)) for value, names in named]
    mark, state = secrets.randbits(62), generator.get_state()
    generator.manual_seed(mark)
    try:
        yield state
    finally:
        seeded = generator.initial_seed() != mark
        if not seeded or (seeded := witness.may_have_used(_SEEDS)):  # Else another thread's holds.
            generator.set_state(state)
        drawn = False
        for value, names, before, rewind in others:
            if rewind and hidden_state(value) != before and witness.may_have_used(names):
                drawn = True
                rewind()
    if seeded:
        raise Untraceable("the call sets torch's seed")
    if drawn:
        raise Untraceable("the call draws from Python's or NumPy's generator; use torch.rand")


def require_no_seed_of_its_own(recorder: Recorder, witness: Witness) -> None:
    """Under `fork_rng` it leaves no trace. Numbers that are made from it are meant as constants."""
    if recorder.seeds_at is not None and witness.may_have_used(_SEEDS):
        raise Untraceable(f"the code at {recorder.seeds_at} draws after the call has set the seed")


def require_hidden_state_unchanged(surroundings: Surroundings, witness: Witness) -> None:
    """Refuse a call that advanced an iterator or the like, which we can neither undo nor repeat."""
    for value, state in surroundings.hidden:
        if hidden_state(value) != state and witness.may_have_used(surroundings.names_of(value)):
            raise BridgeError(
                f"the call changes a {type(value).__name__}, which a compiled program cannot do "
                "on each call. Keep that state in a buffer, or change it outside the model"
            )


@contextlib.contextmanager
def shape_errors_unlogged() -> Iterator[None]:
    """Fake tensors log each error of a shape function with its traceback, and then raise it."""
    logger, thread = torch_private.fake_tensor_log, threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another_thread)


@contextlib.contextmanager
def saved_tensor_hooks_lifted() -> Iterator[None]:
    """Hooks around the call, such as those of `checkpoint`, must not be handed traced tensors."""
    lifted = []
    while hooks := torch_private.saving_hooks(True):
        lifted.append(hooks)
        torch_private.pop_saving_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            torch_private.push_saving_hooks(*hooks)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Unlike switching them off, this lets a capture inside use its own."""
    modes = [torch_private.pop_function_mode() for _ in range(torch_private.function_depth())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch_private.push_function_mode(mode)


@contextlib.contextmanager
def as_in_a_new_thread() -> Iterator[None]:
    """Clear of every mode and of torch's tracer, also from inside an operator."""
    keys, tracing = torch_private.DispatchKey, torch_private.tracing_state()
    usual = torch_private.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    with (
        without_function_modes(), torch_private.no_dispatch_modes(),
        torch_private.function_modes_on(), torch.inference_mode(False),
        torch_private.forced_keys(usual, usual - usual), torch_private.no_autocast(),
        saved_tensor_hooks_lifted(),
    ):  # fmt: skip
        torch_private.set_tracing_state(None)
        try:
            yield
        finally:
            torch_private.set_tracing_state(tracing)


def _survivors(recorder: Recorder) -> list[torch.Tensor]:
    return [tensor for reference in recorder.made if (tensor := reference()) is not None]


def _empty_memo_tables(recorder: Recorder) -> None:
    """Empty each `lru_cache` that holds a traced tensor. It fills again when it is next used."""
    traced = set(map(id, _survivors(recorder)))
    for table in gc.get_objects():
        if type(table) is functools._lru_cache_wrapper:
            members = [table]
            for _ in range(3):
                members = gc.get_referents(*members)
                if not traced.isdisjoint(map(id, members)):
                    table.cache_clear()
                    break
                members = [member for member in members if type(member) in (tuple, list, dict)]


def mend_escaped_tensors(recorder: Recorder) -> None:
    """Give data to traced tensors that the model's code put where the surroundings do not reach.

    That is harmless if they are the same on every call, as in a cache of position tables.
    """
    for clean in (lambda _: gc.collect(1), _empty_memo_tables, lambda _: gc.collect()):
        if not _survivors(recorder):
            return
        clean(recorder)
    alive = tuple(_survivors(recorder))
    holders = [
        holder
        for holder in gc.get_referrers(*alive)
        if holder is not alive and not isinstance(holder, types.FrameType)
    ]
    held = {id(member) for member in gc.get_referents(*holders)}
    recorder.made.clear()
    varying = [tensor for tensor in alive if id(tensor) in held and not _mend(recorder, tensor)]
    if recorder.pads and any(id(tensor) in held for tensor in alive):
        raise Untraceable("the call stores a tensor in a place that is out of sight")
    if varying:
        where = alias_of(varying[0]).node.meta.get("where", "the start of the call")
        raise BridgeError(
            f"the call stores the tensor from {where} in a place that torch_bridge cannot follow. "
            "Return it, or keep it in an attribute, a list or a dict that the model holds"
        )


def _mend(recorder: Recorder, tensor: Any) -> bool:
    node = recorder.node(tensor)
    if depends_on_data(node) if recorder.pads else node.meta["varies"]:
        return False
    torch.utils.swap_tensors(tensor, recorder.evaluate(node, "").clone())
    return True
