"""Real architectures at tiny sizes: quiet as they are, and a cut that is planted in them is found."""

import os

import pytest
import torch
from observer.support import summary

from gradlint.observe.observer import Observer

os.environ["HF_HUB_OFFLINE"] = "1"
transformers = pytest.importorskip("transformers")

TEXT = {
    "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PAIR = {
    "vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
}  # fmt: skip
T5 = {
    "vocab_size": 50,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
VISION = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VISION |= {"image_size": 16, "patch_size": 8}
ARCHITECTURES = {
    "bert": ("MaskedLM", TEXT),
    "roberta": ("SequenceClassification", TEXT),
    "albert": ("MaskedLM", TEXT | {"embedding_size": 8}),
    "electra": ("MaskedLM", TEXT | {"embedding_size": 8}),
    "distilbert": ("MaskedLM", {"vocab_size": 50, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}),
    "deberta-v2": ("SequenceClassification", TEXT | {"pooler_hidden_size": 16}),
    "gpt2": ("CausalLM", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt_neox": ("CausalLM", TEXT),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", {"vocab_size": 50, "hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "llama": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "mamba": ("CausalLM", {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "t5": ("Seq2SeqLM", T5),
    "bart": ("Seq2SeqLM", PAIR),
    "vit": ("ImageClassification", VISION),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}),
    "swin": (
        "ImageClassification",
        {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
    ),
}


def build(architecture):
    torch.manual_seed(0)
    task, settings = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
    tokens = torch.randint(3, 50, (4, 6))
    inputs = {"pixel_values": torch.randn(4, 3, 16, 16)} if task == "ImageClassification" else {"input_ids": tokens}
    return model, inputs | {"labels": torch.arange(4) % 2 if task.endswith("Classification") else tokens}


def train(architecture, prepare=lambda model: model):
    observer = Observer()
    observer.start()
    try:
        model, inputs = build(architecture)
        model = prepare(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(**inputs).loss.backward()
            optimizer.step()
        return observer.observation()
    finally:
        observer.stop()


def cut(module, inputs, output):
    return output.detach()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_error_as_it_is(architecture):
    seen = train(architecture)
    assert [found for found in summary(seen) if found[1] == "error"] == []
    assert sum(row.status == "trains" for row in seen.parameters) > 0.8 * len(seen.parameters)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_planted_cut_is_blamed_on_its_line(architecture):
    planted = []

    def plant(model):
        norms = [(name, part) for name, part in model.named_modules() if "Norm" in type(part).__name__]
        name, part = norms[len(norms) // 2]
        part.register_forward_hook(cut)
        planted.append(f"model.{name}.weight")
        return model

    [error] = [found for found in train(architecture, plant).findings if found.severity == "error"]
    assert (error.rule, error.location.path, error.location.line) == (
        "GRD304",
        __file__,
        cut.__code__.co_firstlineno + 1,
    )
    assert planted[0] in error.victims


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def test_lora_trains_its_factors_and_nothing_else():
    seen = train("llama", with_lora)
    assert seen.findings == ()
    assert {("lora_" in row.name, row.status) for row in seen.parameters} == {(True, "trains"), (False, "frozen")}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_lora_under_a_reentrant_checkpoint_with_frozen_embeddings():
    def prepare(model):
        model = with_lora(model)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.get_input_embeddings()._forward_hooks.clear()  # newer versions guard against this very bug
        model.lm_head.requires_grad_()
        return model

    [finding] = train("llama", prepare).findings
    assert (finding.rule, finding.severity) == ("GRD308", "error")
    assert all("lora_" in name for name in finding.victims)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_quiet(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return with_lora(model)

    assert train("llama", prepare).findings == ()
