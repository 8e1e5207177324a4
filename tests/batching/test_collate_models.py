"""`collate` in place of Hugging Face's collator, with tiny models built from a config."""

from functools import partial

import numpy as np
import pytest

from arraysample import collate, decollate

PAD = {"input_ids": 1, "attention_mask": 0, "labels": -100}
WORDS = ["<unk>", "<pad>", *"abcdefgh"]


def make_tokenizer(side="right"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", padding_side=side)


def tokenized(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(2, len(WORDS), rng.integers(2, 12)).tolist() for _ in range(count)]
    return [{"input_ids": row, "attention_mask": [1] * len(row), "labels": row} for row in rows]


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"pad_multiple": 8}, {"pad_to_multiple_of": 8}),
        ({"pad_length": 13}, {"padding": "max_length", "max_length": 13}),
    ],
)
def test_output_equals_the_seq2seq_collator(side, ours, theirs):
    import torch
    from transformers import DataCollatorForSeq2Seq

    tokenizer = make_tokenizer(side)
    encoded = [tokenizer(text, text_target=target) for text, target in [("a b c", "d"), ("e", "f g h a b")]]
    for items in (tokenized(9), encoded):
        batch = collate(items, pad=PAD, pad_side=side, masks=False, framework="torch", **ours)
        expected = DataCollatorForSeq2Seq(tokenizer, **theirs)(items)
        torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)


@pytest.mark.needs("torch", "transformers", "accelerate")
def test_a_trainer_learns_the_same_weights(tmp_path):
    import torch
    from transformers import DataCollatorForSeq2Seq, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def weights_after(rate, collator):
        torch.manual_seed(0)
        sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes))
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            max_steps=3,
            learning_rate=rate,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(model, arguments, data_collator=collator, train_dataset=tokenized(12)).train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    ours = partial(collate, pad=PAD, masks=False, framework="torch")
    learned = weights_after(0.01, ours)
    assert torch.equal(learned, weights_after(0.01, DataCollatorForSeq2Seq(make_tokenizer())))
    assert not torch.equal(learned, weights_after(0, ours))


@pytest.mark.needs("jax")
@pytest.mark.parametrize("length", [12, None])
def test_a_jitted_step_compiles_once_for_each_length(length):
    import jax
    import jax.numpy as jnp

    traces = []

    @jax.jit
    def step(table, batch):
        traces.append(batch["input_ids"].data.shape)
        return jnp.where(batch["input_ids"].mask, table[batch["input_ids"].data], 0).sum()

    batches = [tokenized(2, seed) for seed in range(4)]
    for items in batches:
        batch = collate(items, pad=PAD, pad_side="left", pad_length=length, framework="jax")
        assert step(jnp.arange(len(WORDS)), batch) == sum(sum(item["input_ids"]) for item in items)
        assert [item["labels"].tolist() for item in decollate(batch)] == [item["labels"] for item in items]
    longest = {max(len(item["labels"]) for item in items) for items in batches}
    assert len(longest) > 1
    assert len(traces) == (1 if length else len(longest))


@pytest.mark.needs("torch", "transformers")
def test_a_tokenizers_output_keeps_no_other_items_words():
    tokenizer, texts = make_tokenizer(), ["a b c", "d"]
    batch = collate([tokenizer(text) for text in texts], pad=PAD, masks=False, framework="torch")
    assert batch.to("cpu").input_ids.tolist() == [[2, 3, 4], [5, 1, 1]]
    assert batch.encodings is None
    items = decollate(tokenizer(texts, padding=True, return_tensors="pt"))
    assert [(item.input_ids.tolist(), item.encodings) for item in items] == [
        ([2, 3, 4], None),
        ([5, 1, 1], None),
    ]
