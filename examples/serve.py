"""`transformers serve` with a compiled model. It takes that command's arguments.

    pip install "transformers[serving]"
    python examples/serve.py HuggingFaceTB/SmolLM2-135M-Instruct --continuous-batching --device cpu

`--device cpu` is where PyTorch loads the weights. The model runs on JAX's default device.
"""

from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

import torch_bridge


class Loader(ModelLoader):
    """The server calls it in the process that runs the model."""

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        model, processor = super().load_model_and_processor(*args, **kwargs)
        return torch_bridge.jit(model), processor


class Server(Serve):
    """Serves a compiled model, with OpenAI's API."""

    loader = property(
        lambda self: self._loader, lambda self, loader: setattr(self, "_loader", _compiling(loader))
    )


def _compiling(loader: ModelLoader) -> ModelLoader:
    loader.__class__ = Loader
    return loader


if __name__ == "__main__":
    typer.run(Server)
