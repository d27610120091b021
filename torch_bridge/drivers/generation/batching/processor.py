"""transformers' batch processor, with our steps in the place of its tensors and its model."""

from typing import Any

import torch
from tqdm.auto import tqdm

from torch_bridge.compat import transformers_batching as hf
from torch_bridge.drivers.generation.batching.pages import Pages
from torch_bridge.drivers.generation.batching.requests import check_request
from torch_bridge.drivers.generation.batching.steps import HEIGHT, Steps, Tile, dealt
from torch_bridge.errors import BridgeError


class _Batch:
    """The requests that were scheduled last, with their tiles and then their tokens."""

    compute_stream = None

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.requests: list[Any] = []
        self.tiles: dict[int, list[Tile]] = {1: [], HEIGHT: []}  # By their height.
        self.chosen: dict[str, tuple[int, float | None, bool]] = {}

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.reset()
        self.requests = requests_in_batch
        for request in (scheduled.state for scheduled in requests_in_batch):
            tokens, first = request.tokens_to_process, request.position_offset
            height = 1 if len(tokens) == 1 else HEIGHT
            for start in range(0, len(tokens), height):
                self.tiles[height] += [Tile(request, first + start, tokens[start : start + height])]
            request.position_offset += len(tokens)

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[Any]]:
        rows = [self.chosen[x.state.request_id] for x in self.requests if x.has_new_token]
        return self.requests, [row[0] for row in rows], [row[1] for row in rows]


class Processor(hf.Processor):
    """Also ends a request alone where transformers would end them all, or say nothing."""

    def __init__(
        self, manager: Any, steps: Steps, pages: Pages, sizes: dict[int, list[int]],
        positions: int | None,
    ) -> None:  # fmt: skip
        settings = manager.continuous_batching_config
        kind = hf.SCHEDULERS.get(settings.scheduler_type, hf.SCHEDULERS["fifo"])
        scheduler = type(kind.__name__, (_Strict, kind), {})(
            pages, settings.safety_margin, settings.max_requests_per_batch
        )
        scheduler.positions, scheduler.router = positions, manager.output_router
        scheduler.vocabulary = manager.model.get_input_embeddings().weight.shape[0]
        super().__init__(
            pages, pages.config, manager.generation_config, settings, manager.logit_processor,
            manager.input_queue, manager.cancel_queue, manager.output_router,
            manager.background_thread_status, torch.device("cpu"), torch.float32, scheduler,
            manager.distributed_helper,
        )  # fmt: skip
        self.inputs_and_outputs = _Batch()
        self._steps, self._sizes, self._positions = steps, sizes, positions

    def warmup(self, model: Any) -> None:
        """Compile every program, and run it once on nothing but padding."""
        shapes = [(size, height) for height, sizes in self._sizes.items() for size in sizes]
        for size, height in tqdm(shapes, "Compiling", unit="program", delay=1):
            self._run(size, height, [])

    def _run(self, size: int, height: int, tiles: list[Tile]) -> Any:
        rows = [tile.request.logit_processor_kwargs for tile in tiles]
        chain = self.logit_processor.chain(rows, size, self._steps.vocabulary)
        return zip(*(x.tolist() for x in self._steps.run(self.cache, size, height, tiles, chain)))

    def _generation_step(self, model: Any) -> None:
        batch = self.inputs_and_outputs
        for height, tiles in batch.tiles.items():
            for size, part in dealt(tiles, height, self._sizes[height]):
                for tile, (token, logprob, valid) in zip(part, self._run(size, height, part)):
                    logprob = logprob if self.return_logprobs else None
                    batch.chosen[tile.request.request_id] = token, logprob, valid

    def update_batch(self) -> None:
        """Hand the tokens to their requests."""
        batch = self.inputs_and_outputs
        for scheduled in list(batch.requests):
            if scheduled.has_new_token and not batch.chosen[scheduled.state.request_id][2]:
                batch.requests.remove(scheduled)
                self._end(scheduled.state, "the next token's probabilities hold NaN or infinity")
        super().update_batch()
        for request in (scheduled.state for scheduled in batch.requests):
            is_active = request.request_id in self.scheduler.active_requests
            if is_active and request.current_len() == self._positions:
                self._end(
                    request,
                    f"the request needs more than the model's {self._positions} positions. "
                    "Shorten the prompt, or lower max_new_tokens",
                )

    def _end(self, request: Any, reason: str) -> None:
        self._handle_request_error(BridgeError(reason), request)
        self.scheduler.finish_request(request.request_id)
        self.scheduler.block_new_requests = False


class _Strict:
    """What is added to the scheduler."""

    active_requests: Any
    waiting_requests: Any
    router: Any
    positions: int | None
    vocabulary: int

    def add_waiting_request(self, state: Any) -> None:
        name = state.request_id
        if name in self.active_requests or name in self.waiting_requests:
            raise BridgeError(f"another request has the id {name!r}. Leave request_id out")
        check_request(state, self.vocabulary, self.positions)
        super().add_waiting_request(state)  # type: ignore[misc]

    def clear_cancelled_requests(self) -> list[Any]:
        cancelled = super().clear_cancelled_requests()  # type: ignore[misc]
        for state in cancelled:
            children = (f"{state.request_id}__child#{n}" for n in range(state.num_children))
            for one in (*map(state.fork, children), state):
                self.router.fail_and_deliver(one, BridgeError("the request was cancelled"))
            self.block_new_requests = False
        return cancelled
