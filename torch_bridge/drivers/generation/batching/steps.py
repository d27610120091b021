"""The programs of continuous batching, and how a batch of requests is dealt out to them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.compat.transformers_batching import layers_by_type
from torch_bridge.drivers.generation import scores
from torch_bridge.drivers.generation.batching.forward import Heads, paged_forward
from torch_bridge.drivers.generation.batching.pages import Pages
from torch_bridge.drivers.generation.forward import SLIDING
from torch_bridge.drivers.generation.step import Step
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.ir.sizes import bucket
from torch_bridge.ops.lowering import key_from_seed
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, Core, Donation, Program, execute
from torch_bridge.xla.status import Status

HEIGHT = 32  # The tokens in a tile of a prompt.
_MOST_TILES = {1: 256, HEIGHT: 64}  # In one step, by their height.


class Tile(NamedTuple):
    """Some consecutive tokens of a request."""

    request: Any
    first: int
    tokens: Sequence[int]


class Draw(NamedTuple):
    """How the tokens of a step are chosen."""

    chain: scores.Chain
    seed: Any


def ladder(height: int, most: int) -> list[int]:
    """The numbers of tiles that have a program: powers of four, and the last."""
    top = min(bucket(most), _MOST_TILES[height])
    return [size for size in (1, 4, 16, 64) if size < top] + [top]


def dealt(tiles: list[Tile], height: int, sizes: list[int]) -> Iterator[tuple[int, list[Tile]]]:
    """The steps for some tiles. Padding costs a prompt its time, and decoding little."""
    while tiles:
        size = next((size for size in sizes if size >= len(tiles)), sizes[-1])
        if height > 1 and 2 * len(tiles) <= size:
            size = sizes[sizes.index(size) - 1]
        yield size, tiles[:size]
        tiles = tiles[size:]


class Steps:
    """Those of the transformers model at `path`."""

    def __init__(self, core: Core, path: str) -> None:
        self.core, self._path = core, path
        model: Any = core.model.get_submodule(path)
        config = model.config.get_text_config()
        try:
            sliding = layers_by_type(config).get(SLIDING, ())
        except ValueError as error:
            raise self._refusal(f"the paged cache does not take its layers ({error})") from None
        heads, self.vocabulary = self._serve(
            self._arguments(None, 1, 1, []), lambda call, step: step.returned([])
        )
        self.heads = [Heads(*one) for one in heads]
        if not heads:
            raise self._refusal("it does not use transformers' AttentionInterface")
        for layer, *_, window in self.heads:  # Its masks may follow either.
            if window != (config.sliding_window if layer in sliding else None):
                raise self._refusal(f"its config and layer {layer} differ on the sliding window")

    def _refusal(self, reason: Any) -> BridgeError:
        name = type(self.core.model.get_submodule(self._path)).__name__
        return BridgeError(f"{name} cannot be batched continuously: {reason}. Use generate")

    def _serve(self, arguments: dict[str, Any], use: Callable[[Call, Step], Any]) -> Any:
        with self.core.locked(), torch.inference_mode(False), torch.no_grad():
            call = Call(self.core, paged_forward, Arguments((), arguments))
            call.loose = ()
            try:
                return Step.serve(call, functools.partial(use, call))
            except Untraceable as error:
                raise self._refusal(error) from error.__cause__

    def _arguments(
        self, pages: Pages | None, size: int, height: int, tiles: Sequence[Tile]
    ) -> dict[str, Any]:
        tokens = np.zeros((size, height), np.int32)
        first, count = np.zeros(size, np.int32), np.zeros(size, np.int32)
        tables = tuple(np.zeros((size, width), np.int32) for width in pages.widths) if pages else ()
        for row, (request, start, own) in enumerate(tiles):
            assert pages is not None
            tokens[row, : len(own)], first[row], count[row] = own, start, len(own)
            for table, allocator in zip(tables, pages.allocators):
                blocks = allocator.block_table[request.request_id]
                table[row, : len(blocks)] = blocks
        return {
            "path": self._path,
            "homes": pages and tuple(map(tuple, pages.homes)),
            "stored": (pages.stored or jax.tree.map(_blank, pages.structs)) if pages else (),
            "tokens": tokens,
            "tables": tables,
            "first": first,
            "count": count,
        }

    def program(self, pages: Pages, size: int, height: int, use: Callable[[Program], Any]) -> Any:
        """`use(program)`, for that of so many tiles."""
        arguments = self._arguments(pages, size, height, [])
        return self._serve(arguments, lambda call, step: use(self._program(call, step, pages)))

    def run(
        self, pages: Pages, size: int, height: int, tiles: Sequence[Tile], chain: scores.Chain
    ) -> list[np.ndarray]:
        """For each tile the next token, its log-probability, and whether it has one."""

        def adopt(outputs: Any, _: bool) -> None:
            pages.stored = outputs[0]

        def use(call: Call, step: Step) -> list[np.ndarray]:
            program, placement = self._program(call, step, pages), self.core.placement
            draws = chain.samples.any() or step.computation.random
            seed = placement.agreed(draw_seed()) if draws else np.zeros(2, np.uint32)
            draw = jax.tree.map(lambda x: placement.lend(x, placement.whole), Draw(chain, seed))
            _, *chosen = execute(call, program, {Pages: pages.stored, Draw: draw}, also=adopt)
            return list(map(np.asarray, chosen))

        return self._serve(self._arguments(pages, size, height, tiles), use)

    def _program(self, call: Call, step: Step, pages: Pages) -> Program:
        if None not in step.programs:
            placement, given = self.core.placement, call.arguments.kwargs
            sources = {id(array): number for number, array in enumerate(call.arguments.tensors)}
            places = [sources[id(array)] for array in jax.tree.leaves(given["stored"])]
            inputs = call.structs(step.computation.inputs)
            inputs = {source: x for source, x in inputs.items() if source not in places}
            chain = scores.chain_of([], np.zeros(len(given["first"]), bool), self.vocabulary)
            small: Any = {source: inputs[source] for source in sources.values() if source in inputs}
            small[Draw] = jax.eval_shape(lambda x: x, Draw(chain, np.zeros(2, np.uint32)))
            for source, structs in small.items():
                inputs[source] = jax.tree.map(lambda x: x.update(sharding=placement.whole), structs)
            program = Program(
                functools.partial(_step, step, places, placement), step.computation.target,
                inputs | {Pages: pages.structs}, placement.whole, donations=[Donation(Pages, 0)],
                name="batched_step",
            )  # fmt: skip
            step.programs[None] = self.core.compiler.shared(program, step.computation, *places)
        return step.programs[None]


def _blank(struct: jax.ShapeDtypeStruct) -> torch.Tensor:
    """It stands for pages that have not been made, and takes no memory."""
    return torch.empty(struct.shape, dtype=torch_dtype(struct.dtype), device="meta")


def _step(
    step: Step, places: list[int], placement: Any, given: Any, _: Any, status: Status
) -> list[Any]:
    chain, seed = given[Draw]
    keys = jax.random.split(key_from_seed(seed))
    logits, stored = step(given | dict(zip(places, jax.tree.leaves(given[Pages]))), keys[0], status)
    tokens, processed, valid = scores.choose(chain, logits, keys[1])
    chosen = jnp.take_along_axis(processed, tokens[:, None], 1, mode="clip")[:, 0]
    logprobs = chosen - jax.nn.logsumexp(processed, 1)
    return [stored, *placement.constrain([tokens, logprobs, valid], placement.whole)]
