"""transformers' Trainer on GPT-2, with and without `jit`, on text of varying length.

    python -m benchmarks.trainer [--steps N] [--batch N] [--longest N] [--json FILE]

Both have their defaults: dropout, clipping, and fused AdamW. In two processes they take turns
on the same batches, which are padded to their longest row. The first epoch is the warm-up.
"""

import argparse
import multiprocessing
import tempfile
import time
from typing import Any

import torch
import transformers as hf

import torch_bridge as tb
from benchmarks.timing import write_json

SHORTEST = 16  # Tokens.


class Turns(hf.TrainerCallback):
    """Times its trainer's steps, while the other trainer waits."""

    def __init__(self, mine: Any, theirs: Any) -> None:
        self._mine, self._theirs = mine, theirs
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._mine.acquire()
        time.sleep(0.2)  # The other's worker threads stop spinning.
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self._theirs.release()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._mine.acquire()  # Freeing a model would slow the other's last step.
        self._theirs.release()


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def train(model: Any, rows: list[torch.Tensor], batch: int, turns: Turns) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder, per_device_train_batch_size=batch, num_train_epochs=2, use_cpu=True,
            save_strategy="no", report_to="none", disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        trainer = hf.Trainer(model, arguments, collate, rows, callbacks=[turns])
        trainer.remove_callback(hf.PrinterCallback)
        return trainer.train().training_loss


def _in_child(connection: Any, *arguments: Any) -> None:
    connection.send(run(*arguments))


def run(compiles: bool, options: argparse.Namespace, mine: Any, theirs: Any) -> dict[str, Any]:
    """One trainer's figures."""
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config())
    lengths = torch.randint(SHORTEST, options.longest + 1, (options.steps * options.batch,))
    rows = [torch.randint(1000, 1200, (length,)) for length in lengths]
    if compiles:
        tb.jit(model)
    loss = train(model, rows, options.batch, turns := Turns(mine, theirs))
    found = {"loss": loss, "seconds": turns.seconds}
    if compiles:
        stats = tb.wrapper_of(model).stats
        assert not (stats.eager_calls or stats.breaks), stats
        found["programs"] = stats.compiles
    return found


def main() -> None:
    """Measure and report."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=12, help="in each of the two epochs")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--longest", type=int, default=128, help="the tokens of a row, at most")
    parser.add_argument("--json")
    options = parser.parse_args()
    processes = multiprocessing.get_context("spawn")
    first, second = processes.Semaphore(1), processes.Semaphore(0)
    reader, writer = processes.Pipe(duplex=False)
    arguments = writer, False, options, first, second
    processes.Process(target=_in_child, args=arguments, daemon=True).start()
    ours, eager = run(True, options, second, first), reader.recv()
    if abs(ours["loss"] / eager["loss"] - 1) > 0.02:  # Their dropout masks differ.
        raise SystemExit(f"the mean loss is {ours['loss']}, and eager's {eager['loss']}")
    (warm_up, after), (_, before) = (
        (sum(run["seconds"][: options.steps]), sum(run["seconds"][options.steps :]))
        for run in (ours, eager)
    )
    print(
        f"{before / after:.2f}x eager, at {after / options.steps:.2f} s a step, in "
        f"{ours['programs']} programs. The first epoch took {warm_up:.0f} s, and the second "
        f"{after:.0f} s"
    )
    write_json(options.json, {"torch_bridge": ours, "eager": eager, "speedup": before / after})


if __name__ == "__main__":
    main()
