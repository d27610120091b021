"""One tiny language model, and the five drivers behind one interface."""

import jax
import numpy as np
import optax
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import torch_bridge as tb

WORDS, WIDTH, RATE = 16, 8, 0.1


class Tiny(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Each token sees the sum of those before it. `extra(self, ids, logits)` has the last word."""

    config_class = transformers.PretrainedConfig
    _can_compile_fullgraph = True

    def __init__(self, extra=None):
        super().__init__(transformers.PretrainedConfig(num_hidden_layers=1, vocab_size=WORDS))
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.register_buffer("calls", torch.zeros(()))
        self.extra = extra
        self.eval()

    def forward(self, input_ids, attention_mask=None, cache=None, **_):
        x = self.embedding(input_ids)[:, None]
        places = torch.arange(input_ids.shape[1])
        if cache is not None:
            places = places + cache.get_seq_length()
            x, _ = cache.update(x, x, 0)
        seen = torch.arange(x.shape[2]) <= places[:, None]
        logits = self.head((x * seen[..., None]).sum(2).tanh())
        if self.extra is not None:
            logits = self.extra(self, input_ids, logits)
        return CausalLMOutputWithPast(logits=logits, cache=cache)


def _tensor(array):
    wide = torch.from_numpy(np.array(array, np.float32))
    return wide.to(getattr(torch, array.dtype.name))


def _key():
    return jax.random.key(int(torch.randint(2**31, ())))


class Calling:
    """`driver(ids)` gives logits, and `eager(model, ids)` what PyTorch gives for the same job."""

    def __init__(self, model, folder, **options):
        self.fast, self.folder, self.options = tb.JittableModule(model, **options), folder, options

    def __call__(self, ids):
        with torch.no_grad():
            return self.fast(ids).logits

    def eager(self, model, ids):
        with torch.no_grad():
            return model(ids).logits

    def lower(self, ids):
        """The programs as text."""
        return [self.fast.lower(ids).as_text()]

    @property
    def state(self):
        return {**self.fast.params, **self.fast.buffers}

    @property
    def stats(self):
        return self.fast.stats


def _loss(model, ids):
    logits = model(ids).logits
    return logits.float().square().mean(), logits


class Training(Calling):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.step = self.fast.train_step(_loss, optax.sgd(RATE))

    def __call__(self, ids):
        return self.step(ids)[1]

    def eager(self, model, ids):
        loss, logits = _loss(model, ids)
        loss.backward()
        torch.optim.SGD(model.parameters(), RATE).step()
        model.zero_grad()
        torch.clear_autocast_cache()
        return logits.detach()

    def lower(self, ids):
        return [self.step.lower(ids).as_text()]


class Functional(Calling):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.apply, self.params, self.buffers = tb.to_jax(self.fast)

    def __call__(self, ids):
        out, self.buffers = self.apply(self.params, self.buffers, ids.numpy(), rng=_key())
        return _tensor(out.logits)

    def lower(self, ids):
        traced = jax.jit(self.apply).trace(self.params, self.buffers, ids.numpy())
        return [traced.lower(lowering_platforms=("tpu",)).as_text()]

    @property
    def state(self):
        return self.params | self.buffers


class Generation(Calling):
    def __call__(self, ids):
        return self.eager(self.fast, ids)

    def eager(self, model, ids):
        out = model.generate(
            ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(out.logits, 1)

    def lower(self, ids):
        return [each.as_text() for each in self.fast.lower_generate(ids, max_new_tokens=3)]


class Export(Calling):
    """It exports at its first call, with a dynamic length."""

    loaded = None

    def __call__(self, ids):
        if self.loaded is None:
            length = {"input_ids": {1: torch.export.Dim("length", min=2, max=64)}}
            shapes = length if self.fast.extra is None else None
            self.fast.export(self.folder, (ids,), platforms=["cpu"], dynamic_shapes=shapes)
            self.loaded = tb.load(self.folder, cache_dir=self.options.get("cache_dir"))
        return _tensor(self.loaded(ids.numpy(), rng=_key()).logits)

    @property
    def state(self):
        return self.loaded.params | self.loaded.buffers

    @property
    def stats(self):
        return self.loaded.stats


DRIVERS = [Calling, Training, Functional, Generation, Export]
