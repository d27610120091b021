"""One line of `jit` in the libraries that people train and serve with, against the same without."""

import contextlib
import os

import pytest
import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from helpers import products_in, products_in_torch, same
from language_models import VOCABULARY, bert, causal
from other_targets import crossings, with_its_own_memory
from torch import nn

import torch_bridge as tb

pytestmark = pytest.mark.slow
WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, VOCABULARY))]
TEXTS = [" ".join(WORDS[3 + (row * 5 + n * 3) % 20] for n in range(8)) for row in range(8)]
ROWS = [
    {"input_ids": row, "labels": row}
    for row in torch.randint(3, VOCABULARY, (8, 8), generator=torch.Generator().manual_seed(0))
]
QUIET = {
    "report_to": "none", "use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2,
    "max_steps": 6, "learning_rate": 0.01, "logging_steps": 1, "save_steps": 3, "warmup_steps": 2,
    "weight_decay": 0.01,
}  # fmt: skip
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(params=["shared", "apart"])
def memory(request):
    with with_its_own_memory() if request.param == "apart" else contextlib.nullcontext():
        yield


def eager(model):
    return model


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(99))), "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def llama():
    torch.manual_seed(0)
    return causal(tie_word_embeddings=True)


def lora(**options):
    import peft

    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)


def with_lora():
    import peft

    return peft.get_peft_model(llama(), lora())


def saved(folder):
    """Each file's name, with its tensors if it has weights."""
    return {
        str(path.relative_to(folder)): (
            dict(sorted(safetensors.torch.load_file(path).items()))
            if path.suffix == ".safetensors"
            else None
        )
        for path in sorted(folder.rglob("*"))
    }


class Watch(transformers.TrainerCallback):
    """Runs the fifth step inside a context."""

    def __init__(self, context):
        self.context, self.stack = context, contextlib.ExitStack()

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 4:
            self.found = self.stack.enter_context(self.context)

    def on_log(self, *args, **_):
        self.stack.close()


def outcome(trainer, folder):
    """The logged figures and the saved files, and the products that PyTorch ran in a step."""
    watch = Watch(torch.profiler.profile())
    trainer.add_callback(watch)
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    names = ("loss", "grad_norm", "eval_loss", "entropy", "mean_token_accuracy")
    logs = [float(entry[n]) for entry in trainer.state.log_history for n in names if n in entry]
    products = products_in(watch.found)
    return (torch.tensor(logs), saved(folder)), products + products_in_torch(trainer.evaluate)


def as_eager(run, prepare, tmp_path, **tolerances):
    (got, products), (want, eagers) = (
        run(way, tmp_path / name) for name, way in (("got", prepare), ("want", eager))
    )
    same(got, want, **tolerances or CLOSE)
    assert eagers and not products


def trainer_for(model, folder, **options):
    arguments = transformers.TrainingArguments(str(folder), **QUIET | options)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {}),
        (with_lora, {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}),
    ],
)
def test_trainer(memory, tmp_path, build, options):
    def run(prepare, folder):
        return outcome(trainer_for(prepare(build()), folder, **options), folder)

    as_eager(run, tb.jit, tmp_path)


@pytest.mark.parametrize("prepare", [tb.jit, tb.JittableModule])
def test_trainer_with_autocast_and_checkpointing(tmp_path, prepare):
    def run(prepare, folder):
        options = {"bf16": True, "gradient_checkpointing": True, "optim": "sgd"}
        trainer = trainer_for(prepare(llama()), folder, label_smoothing_factor=0.1, **options)
        return outcome(trainer, folder)

    as_eager(run, prepare, tmp_path, rtol=3e-2, atol=3e-2)


def test_trainer_resumes(tmp_path):
    whole = llama()
    trainer_for(whole, tmp_path).train()
    with with_its_own_memory():
        model = tb.jit(llama())
        trainer_for(model, tmp_path / "rest").train(str(tmp_path / "checkpoint-3"))
        same(dict(model.state_dict()), dict(whole.state_dict()), **CLOSE)


@pytest.mark.parametrize(
    ("prepare", "build", "options"),
    [
        (tb.jit, llama, {}),
        (
            tb.jit,
            with_lora,
            {"bf16": True, "gradient_accumulation_steps": 2, "optim": "adamw_torch"},
        ),
        (tb.JittableModule, llama, {}),
    ],
)
def test_a_steady_step_of_trainer_moves_the_batch_and_scalars(tmp_path, prepare, build, options):
    with with_its_own_memory():
        trainer = trainer_for(prepare(build()), tmp_path, save_strategy="no", **options)
        trainer.add_callback(watch := Watch(crossings()))
        trainer.train()
    batch, parts = 2 * 8 * 8, options.get("gradient_accumulation_steps", 1)
    tensors = [size for size in watch.found if size > 8]
    # The tokens and the labels, at most once for each pass. The smallest weight has 64 bytes.
    assert set(tensors) == {batch} and len(tensors) <= 4 * parts
    assert sum(watch.found) - sum(tensors) <= 32 * parts


@pytest.mark.parametrize("adapter", [False, True])
def test_trl(memory, tmp_path, adapter):
    import datasets
    import trl

    def run(prepare, folder):
        texts = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(
            prepare(llama()), trl.SFTConfig(str(folder), bf16=False, **QUIET), train_dataset=texts,
            eval_dataset=texts, processing_class=tokenizer(),
            peft_config=lora() if adapter else None,
        )  # fmt: skip
        return outcome(trainer, folder)

    as_eager(run, tb.jit, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(memory, tmp_path):
    import lightning

    class LastEpoch(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                self.profile = torch.profiler.profile()
                self.profile.start()

        def on_train_end(self, *_):
            self.profile.stop()

    class Coder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
            self.decoder = nn.Linear(4, 8)

        def forward(self, x):
            return self.encoder(x)

        def training_step(self, x, index):
            loss = F.mse_loss(self.decoder(self(x)), x)
            self.log("loss", loss)
            return loss

        def validation_step(self, x, index):
            self.log("held out", F.mse_loss(self.decoder(self.forward(x)), x))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def run(prepare, folder):
        torch.manual_seed(0)
        model, data = prepare(Coder()), torch.utils.data.DataLoader(torch.randn(96, 8), 8)

        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False,
            gradient_clip_val=0.1, default_root_dir=folder, enable_model_summary=False,
            callbacks=[last := LastEpoch()],
        )  # fmt: skip
        trainer.fit(model, data, data)
        file = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        weights, state = dict(file["state_dict"]), file["optimizer_states"][0]["state"]
        return (trainer.callback_metrics, weights, state), products_in(last.profile)

    as_eager(run, tb.jit, tmp_path)


@pytest.mark.parametrize("prepare", [tb.jit, tb.JittableModule])
def test_sentence_transformers(tmp_path, prepare):
    import sentence_transformers

    bert().save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    texts = [text[: 3 * count + 2] for count, text in enumerate(TEXTS, 1)]

    def run(prepare, folder):
        model = prepare(sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu"))
        model.save(str(folder), create_model_card=False)
        vectors = torch.from_numpy(model.encode(texts, batch_size=3))
        return (vectors, saved(folder)), products_in_torch(
            lambda: model.encode(texts, batch_size=3)
        )

    as_eager(run, prepare, tmp_path)


@pytest.mark.parametrize("prepare", [tb.jit, tb.JittableModule])
def test_diffusers(tmp_path, prepare):
    import diffusers

    def run(prepare, folder):
        torch.manual_seed(0)
        sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        network = diffusers.UNet2DModel(sample_size=8, **sizes, **blocks)
        pipeline = diffusers.LDMPipeline(
            diffusers.VQModel(**sizes), network, diffusers.DDIMScheduler()
        )
        pipeline.unet = prepare(pipeline.unet)
        if prepare is not eager:
            tb.jit(pipeline.vqvae)  # The pipeline calls its `decode`.

        def draw():
            seed = torch.Generator().manual_seed(0)
            return pipeline(generator=seed, num_inference_steps=3, output_type="np").images

        pipeline.save_pretrained(folder)
        image = torch.from_numpy(draw())
        index = (folder / "model_index.json").read_text()
        return (image, index, saved(folder)), products_in_torch(draw)

    as_eager(run, prepare, tmp_path)
    assert "unet" in os.listdir(tmp_path / "got")
