"""What people really train with, each on a tiny model with one planted cut."""

import sys

import pytest
import torch
from probe.support import GATED, HEALTHY, needs, probe, snapshot, write

START = """
    torch.manual_seed(0)
    model = Gated()
    x, y = torch.randn(64, 4), torch.randn(64, 1)
"""
LOOPS = {
    "amp with a skipped step": """
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        while True:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    """,
    "accumulation": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
        while True:
            for inputs, targets in zip(x.split(8), y.split(8)):
                (nn.functional.mse_loss(model(inputs), targets) / 8).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    """,
    "lbfgs": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            return loss

        while True:
            optimizer.step(closure)
    """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            optimizer.zero_grad()
            nn.functional.mse_loss(checkpoint(model, x, use_reentrant=False), y).backward()
            optimizer.step()
    """,
    "reentrant checkpointing": """
        from torch.utils.checkpoint import checkpoint

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            optimizer.zero_grad()
            hidden = checkpoint(model, model.body(x), use_reentrant=True)
            nn.functional.mse_loss(hidden, y).backward()
            optimizer.step()
    """,
    "compile": """
        saved = {f"_orig_mod.{name}": value for name, value in model.state_dict().items()}
        model = torch.compile(model, fullgraph=True)
        model.load_state_dict(saved)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(mode="reduce-overhead")
        def criterion(prediction):
            return nn.functional.mse_loss(prediction, y)

        while True:
            optimizer.zero_grad()
            criterion(model(x)).backward()
            optimizer.step()
            torch.save(model._orig_mod.state_dict(), "last.pt")
    """,
    "torchscript": """
        model = torch.jit.script(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.jit.script
        def criterion(prediction, target):
            return (prediction - target).square().mean()

        while True:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
            model.save("scripted.pt")
            torch.jit.save(torch.jit.trace(model, x), "traced.pt")
            with torch.no_grad():
                assert torch.equal(torch.jit.load("scripted.pt")(x), model(x))
    """,
    "a thread": """
        import threading

        def train():
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            while True:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()

        threading.Thread(target=train).start()
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_plain_torch(tmp_path, loop):
    if loop == "compile" and sys.version_info >= (3, 13) and torch.__version__ < "2.6":
        pytest.skip("this torch cannot compile on this Python, with the probe or without")
    script = write(tmp_path / "train.py", GATED, START, LOOPS[loop])
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert (done.run["stopped"], done.run["steps"]) == ("steps", 5)
    assert list(snapshot(tmp_path)) == ["train.py"]


def test_hand_written_updates(tmp_path):
    loop = """
        while True:
            model.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter -= 0.01 * parameter.grad
    """
    script = write(tmp_path / "train.py", GATED, START, loop)
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert done.run["stopped"] == "steps"


def test_the_slowest_of_several_optimizers_decides(tmp_path):
    gan = """
        critic, generator = Gated(), nn.Linear(2, 4)
        critic_optimizer = torch.optim.Adam(critic.parameters())
        generator_optimizer = torch.optim.Adam(generator.parameters())
        while True:
            for _ in range(5):
                critic_optimizer.zero_grad()
                fake = generator(torch.randn(8, 2)).detach()
                (critic(fake).sigmoid().mean() - critic(torch.randn(8, 4)).sigmoid().mean()).backward()
                critic_optimizer.step()
            generator_optimizer.zero_grad()
            (-critic(generator(torch.randn(8, 2))).mean()).backward()
            generator_optimizer.step()
    """
    write(tmp_path / "train.py", HEALTHY, gan)
    done = probe(tmp_path, "train.py")
    done.assert_quiet()
    assert (len(done.statuses), done.run["steps"]) == (8, 25)


@needs("lightning")
def test_lightning(tmp_path):
    training = """
        import lightning

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Gated()

            def training_step(self, batch, index):
                loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
                self.log("loss", loss, prog_bar=True)
                return loss

            def validation_step(self, batch, index):
                self.log("error", (self.net(batch[0]) - batch[1]).abs().mean())

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1)), 4)
        saving = lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", "best", enable_version_counter=False)
        trainer = lightning.Trainer(max_epochs=-1, accumulate_grad_batches=2, gradient_clip_val=1, callbacks=[saving])
        trainer.fit(Task(), data, data)
    """
    script = write(tmp_path / "train.py", GATED, training)
    best = write(tmp_path / "checkpoints" / "best.ckpt", "precious")
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert (done.run["steps"], done.run["diverted"]) == (5, ["checkpoints/best.ckpt"])
    assert best.read_text() == "precious"


@needs("accelerate")
def test_accelerate(tmp_path):
    training = """
        from accelerate import Accelerator

        accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
        model, optimizer, data = accelerator.prepare(model, torch.optim.Adam(model.parameters()), data)
        accelerator.save_state("state")
        accelerator.load_state("state")
        while True:
            for inputs, targets in data:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                    optimizer.step()
                    optimizer.zero_grad()
    """
    script = write(tmp_path / "train.py", GATED, START, training)
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert "state/model.safetensors" in done.run["diverted"]


LLAMA = """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 6))]
"""


@needs("transformers", "accelerate")
def test_the_hugging_face_trainer(tmp_path):
    training = """
        class Regularised(Trainer):
            def compute_loss(self, model, inputs, **options):
                output = model(**inputs)
                penalty = output.logits.logsumexp(-1).square().mean().item()  # culprit
                return output.loss + 0.1 * penalty

        settings = TrainingArguments("out", save_steps=2, save_total_limit=1, warmup_steps=2, report_to=[])
        Regularised(model, settings, train_dataset=data).train()
    """
    script = write(tmp_path / "train.py", LLAMA, training)
    old = write(tmp_path / "out" / "checkpoint-1" / "model.safetensors", "precious")
    done = probe(tmp_path, "train.py")
    done.assert_blames(script, "GRD302", "")
    assert set(done.statuses.values()) == {"trains"}
    assert done.run["steps"] == 5
    assert "out/checkpoint-1/" in done.run["diverted"]  # rotated away
    assert old.read_text() == "precious"
    # `resume_from_checkpoint` would take what is left of a newer one for the last.
    assert [path.name for path in old.parents[1].iterdir()] == ["checkpoint-1"]


@needs("transformers", "accelerate", "peft")
def test_lora_with_checkpointing_on_an_emulated_gpu_is_quiet(tmp_path):
    training = """
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
        settings = TrainingArguments(
            "out", gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False}, report_to=[]
        )
        settings.save_steps = 2
        Trainer(model, settings, train_dataset=data).train()
    """
    write(tmp_path / "train.py", LLAMA, training)
    done = probe(tmp_path, "--device", "emulate", "train.py")
    assert (done.status, done.report["findings"]) == (0, []), done.stderr
    assert {("lora_" in name, status) for name, status in done.statuses.items()} == {
        (True, "trains"),
        (False, "frozen"),
    }
