"""Tiny models from configs, and checks of `use_token_batches` that pass on one process and on two."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from torch import distributed
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from arraysample.integrations.transformers import Collator, use_token_batches
from tests.support.ranks import everyones

TOKENIZER = SimpleNamespace(pad_token_id=0, padding_side="right")
COMMON = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
CONFIGS = {
    "llama": SIZES | {"num_hidden_layers": 2},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64},
    "qwen3_moe": SIZES | EXPERTS | {"num_hidden_layers": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "lfm2": SIZES | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": SIZES
    | EXPERTS
    | LINEAR
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 8},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
}


def tiny(kind):
    """Return a model without dropout."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON, **CONFIGS[kind])
    for name in ("dropout_rate", "attn_pdrop", "embd_pdrop", "resid_pdrop"):
        if hasattr(config, name):
            setattr(config, name, 0.0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def documents(count, targets=False):
    """The first token says which item it is. The labels leave out a prompt, and in item 0 everything."""
    rng, items = np.random.default_rng(0), []
    for number in range(count):
        ids = [2 + number, *rng.integers(2, 64, rng.integers(2, 12)).tolist()]
        prompt = int(rng.integers(len(ids) - 1)) if number else len(ids)
        labels = [-100] * prompt + ids[prompt:]
        items.append({"input_ids": ids, "labels": ids[:1] * int(rng.integers(1, 20)) if targets else labels})
    return items


def trainer_of(model, items, collator, folder, cls=Trainer, **options):
    options = {"save_strategy": "no", "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0} | options
    options |= {"ddp_backend": "gloo" if distributed.is_initialized() else None, "disable_tqdm": True}
    arguments = Seq2SeqTrainingArguments(folder, use_cpu=True, lr_scheduler_type="constant", **options)
    return cls(model, arguments, collator, items)


class Recording(Seq2SeqTrainer):
    def train(self, *arguments):
        self.batches = []
        super().train(*arguments)
        return [item_numbers(batch) for batch in self.batches]

    def training_step(self, model, inputs, *arguments):
        self.batches.append(dict(inputs))
        return super().training_step(model, inputs, *arguments)


def item_numbers(batch):
    ids = batch["input_ids"]
    return ((ids[batch["position_ids"] == 0] if "position_ids" in batch else ids[:, 0]) - 2).tolist()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def mean_loss(model, items, smoothing=0.0):
    """The mean over all predicted tokens, with each item on its own."""
    logits, targets = [], []
    for item in items:
        ids, labels = (torch.tensor([item[name]]) for name in ("input_ids", "labels"))
        shift = int(not model.config.is_encoder_decoder)
        logits.append(model(input_ids=ids, labels=labels).logits[0, : labels.shape[1] - shift])
        targets.append(labels[0, shift:])
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets), label_smoothing=smoothing)


def a_resumed_trainer_sees_the_same_batches(folder):
    items = documents(30)
    for packed in (False, True):

        def train(step=None, packed=packed, **options):
            model, saved = tiny("llama"), folder / str(packed)
            options |= {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
            collator = Collator(TOKENIZER, model, packed=packed, pad_multiple=4)
            trainer = use_token_batches(trainer_of(model, items, collator, saved, Recording, **options), 48)
            seen = trainer.train(step and str(saved / f"checkpoint-{step}"))
            assert max(batch["input_ids"].numel() for batch in trainer.batches) <= 48
            return seen, weights(model)

        seen, learned = train(save_strategy="steps", save_steps=1)
        half = len(seen) // 2
        for epoch in (seen[:half], seen[half:]):
            assert sorted(item for part in everyones(epoch) for batch in part for item in batch) == [
                *range(30)
            ]
        assert seen[:half] != seen[half:]
        steps = -(-half // 2)
        for step, done in ((1, 2), (steps, half), (steps + 1, half + 2)):
            rest, again = train(step)
            assert rest == seen[done:] != []
            torch.testing.assert_close(again, learned)
    assert train(seed=1, data_seed=42)[0] == seen != train(seed=1)[0]


def a_step_is_the_mean_over_all_its_tokens(folder):
    cases = [("t5", False, 0.0), ("t5", False, 0.1), ("gpt2", False, 0.0), ("llama", True, 0.0)]
    for kind, packed, smoothing in cases:
        model, items = tiny(kind), documents(12, targets=kind == "t5")
        budget, plain = 32 if kind == "t5" else 13, copy.deepcopy(model)
        options = {"max_steps": 1, "gradient_accumulation_steps": 16, "label_smoothing_factor": smoothing}
        trainer = trainer_of(
            model,
            items,
            Collator(TOKENIZER, model, packed=packed),
            folder,
            Recording,
            logging_steps=1,
            **options,
        )
        use_token_batches(trainer, budget).train()
        targets = [batch["labels"].numel() * (kind == "t5") for batch in trainer.batches]
        assert all(
            one["input_ids"].numel() + more <= budget
            for one, more in zip(trainer.batches, targets, strict=True)
        )
        (loss := mean_loss(plain, items, smoothing)).backward()
        gradient = torch.nn.utils.parameters_to_vector(parameter.grad for parameter in plain.parameters())
        torch.testing.assert_close(weights(plain) - weights(model), gradient, atol=1e-5, rtol=1e-3)
        assert abs(trainer.state.log_history[0]["loss"] - loss.item()) < 1e-4


CHECKS = [a_resumed_trainer_sees_the_same_batches, a_step_is_the_mean_over_all_its_tokens]
