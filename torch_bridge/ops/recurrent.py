"""Recurrent layers as one scan for each layer and direction, and packed sequences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.ops.arrays import widen
from torch_bridge.ops.linear import linear
from torch_bridge.ops.registry import Context, rule

State = tuple[Array, ...]
Cell = Callable[[Array, Array, State], State]  # From the input's and the hidden state's gates.


def _lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    write, keep, candidate, read = jnp.split(from_input + from_hidden, 4, -1)
    memory = lax.logistic(keep) * state[1] + lax.logistic(write) * jnp.tanh(candidate)
    return lax.logistic(read) * jnp.tanh(memory), memory


def _gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    reset, keep, new = zip(jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1))
    candidate = jnp.tanh(new[0] + lax.logistic(reset[0] + reset[1]) * new[1])
    return (candidate + lax.logistic(keep[0] + keep[1]) * (state[0] - candidate),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda from_input, from_hidden, _: (jnp.tanh(from_input + from_hidden),),
    "rnn_relu": lambda from_input, from_hidden, _: (jax.nn.relu(from_input + from_hidden),),
}


@dataclasses.dataclass(frozen=True)
class _Stack:
    """The layers of one call. The fields after `cell` are the operator's arguments."""

    ctx: Context
    cell: Cell
    initial: Any
    params: Sequence[Array]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def _product(self, x: Array, matrix: Array) -> Array:
        flat = x.astype(matrix.dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        ctx = self.ctx.at(self.ctx.target.recurrent_precision)
        return linear(ctx, flat, matrix, None, True).reshape(*x.shape[:-1], matrix.shape[0])

    def _direction(
        self, x: Array, alive: Array | None, state: State, params: Sequence[Array], reverse: bool
    ) -> tuple[State, Array]:
        input_matrix, hidden_matrix, *rest = params
        input_bias, hidden_bias = map(widen, rest[:2]) if self.has_biases else (0, 0)
        projection = rest[2 * self.has_biases :]

        def step(state: State, frame: tuple[Array, Array | None]) -> tuple[State, Array]:
            from_input, alive = frame
            new = self.cell(from_input, self._product(state[0], hidden_matrix) + hidden_bias, state)
            if projection:
                new = (self._product(new[0], projection[0]), *new[1:])
            if alive is not None:
                new = tuple(jnp.where(alive[:, None], *pair) for pair in zip(new, state))
            return new, new[0]

        frames = self._product(x, input_matrix) + input_bias, alive
        return lax.scan(step, state, frames, reverse=reverse)

    def run(self, x: Array, alive: Array | None = None) -> tuple[Array, ...]:
        """The outputs and final states for (time, batch, features). Dead steps keep the state."""
        directions = 1 + self.bidirectional
        each = len(self.params) // (self.layers * directions)
        finals = []
        for layer in range(self.layers):
            if layer and self.train and self.dropout:
                key = jax.random.fold_in(self.ctx.key(), layer)
                kept = jax.random.bernoulli(key, np.float32(1 - self.dropout), x.shape)
                x = x * kept * (1 / (1 - self.dropout) if self.dropout < 1 else 0)
            outputs = []
            for at in range(layer * directions, (layer + 1) * directions):
                state = tuple(widen(part[at]) for part in jax.tree.leaves(self.initial))
                params = self.params[at * each : (at + 1) * each]
                state, output = self._direction(x, alive, state, params, at % directions == 1)
                finals.append(state)
                outputs.append(output)
            x = jnp.concatenate(outputs, -1)
        return x, *map(jnp.stack, zip(*finals))


def _unpack(data: Array, batch_sizes: Array, batch: int, fill: Any) -> tuple[Array, Array]:
    """Packed rows as (time, batch, ...), and which of those places they fill."""
    alive = jnp.arange(batch) < batch_sizes[:, None]
    rows = (jnp.cumsum(batch_sizes) - batch_sizes)[:, None] + jnp.arange(batch)
    mask = alive.reshape(alive.shape + (1,) * (data.ndim - 1))
    return jnp.where(mask, jnp.take(data, rows, 0, mode="clip"), fill), alive


def _pack(padded: Array, alive: Array, rows: int) -> Array:
    return padded[jnp.nonzero(alive, size=rows)]


def _over_padded(cell: Cell, ctx: Context, x: Array, *options: Any, alive: Any = None) -> Any:
    *layers, batch_first = options
    output, *finals = _Stack(ctx, cell, *layers).run(x.swapaxes(0, 1) if batch_first else x, alive)
    return output.swapaxes(0, 1) if batch_first else output, *finals


def first_steps(ctx: Context, *arguments: Any) -> tuple[Array, ...]:
    """An operator of our own: a layer's arguments, then its name and which steps count."""
    *own, name, alive = arguments
    return _over_padded(_CELLS[name], ctx, *own, alive=alive[:, None])


rule(first_steps)(first_steps)


def _over_packed(cell: Cell, ctx: Context, data: Array, batch_sizes: Array, *layers: Any) -> Any:
    x, alive = _unpack(data, batch_sizes, ctx.out[1].shape[1], 0)
    output, *finals = _Stack(ctx, cell, *layers).run(x, alive)
    return _pack(output, alive, ctx.shape[0]), *finals


for _name, _cell in _CELLS.items():
    rule(f"{_name}.input")(functools.partial(_over_padded, _cell))
    rule(f"{_name}.data")(functools.partial(_over_packed, _cell))


@rule("_pack_padded_sequence")
def _pack_padded(ctx: Context, x: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    x = x.swapaxes(0, 1) if batch_first else x
    rows, steps = ctx.shape[0], ctx.out[1].shape[0]
    ctx.check(lengths > 0, "pack_padded_sequence: every length has to be greater than 0")
    ctx.check(lengths <= x.shape[0], "pack_padded_sequence: a length exceeds the padded length")
    ctx.check(jnp.diff(lengths) <= 0, "`lengths` must be sorted in decreasing order")
    ctx.guard(lengths.sum(), rows)
    ctx.guard(lengths.max(), steps)
    alive = jnp.arange(steps)[:, None] < lengths
    return _pack(x, alive, rows), alive.sum(1)


@rule("_pad_packed_sequence")
def _pad_packed(
    ctx: Context, data: Array, batch_sizes: Array, batch_first: bool, fill: Any, _length: int
) -> tuple[Array, Array]:
    steps, batch = ctx.shape[int(batch_first)], ctx.out[1].shape[0]
    ctx.guard(batch_sizes[0], batch)
    batch_sizes = jnp.pad(batch_sizes, (0, steps - batch_sizes.shape[0]))
    padded, alive = _unpack(data, batch_sizes, batch, jnp.asarray(fill).astype(data.dtype))
    return padded.swapaxes(0, 1) if batch_first else padded, alive.sum(0)
