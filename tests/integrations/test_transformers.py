"""`Collator` and `use_token_batches`. The proofs that need a `Trainer` to train are in language_models.py."""

import importlib
import itertools
import pickle

import numpy as np
import pytest

from arraysample import Bins, decollate
from tests.batching.test_collate_models import make_tokenizer

pytestmark = pytest.mark.needs("torch", "transformers", "accelerate")


@pytest.fixture(scope="module")
def lm():
    return importlib.import_module("tests.integrations.language_models")


@pytest.fixture(scope="module")
def packer(lm):
    return lm.Collator(lm.TOKENIZER, lm.tiny("llama"), packed=True)


def assert_same_batch(batch, expected):
    import torch

    torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("multiple", [1, 8])
def test_padded_it_equals_the_seq2seq_collator(lm, side, multiple):
    import torch
    from transformers import DataCollatorForSeq2Seq

    tokenizer, t5 = make_tokenizer(side), lm.tiny("t5")
    more = {"return_token_type_ids": True, "return_special_tokens_mask": True}
    encoded = [
        tokenizer(text, text_target=target, **more) for text, target in [("a b c", "d"), ("e", "f g h a")]
    ]
    plain = lm.documents(5)
    batches = [
        encoded,
        plain,
        plain[:1],
        [*plain, {"input_ids": [], "labels": []}],
        [item | {"labels": None} for item in plain],
        [{"input_ids": item["input_ids"]} for item in plain],
        [{"input_ids": item["input_ids"], "label": item["labels"]} for item in plain],
        [item | {"weight": 0.5, "number": 3, "vector": [1.0, 2.0]} for item in plain],
    ]
    for items, model in itertools.product(batches, (None, t5)):
        ours = lm.Collator(tokenizer, model, pad_multiple=multiple)
        expected = DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=multiple)(items)
        assert type(ours(items)) is type(expected)
        assert_same_batch(ours(items), expected)
    for form in (tuple, torch.tensor, lambda values: np.array(values, np.int16)):
        items = [{name: form(values) for name, values in item.items()} for item in plain]
        assert_same_batch(ours(items), ours(plain))


def test_other_fields_are_padded_if_they_have_a_value_for_each_token(lm):
    items = [
        {
            "input_ids": [5, 6],
            "weights": [1, 0.5],
            "kept": [True, False],
            "spans": [[0, 1], [1, 2]],
            "id": "a",
        },
        {"input_ids": [7], "weights": [2], "kept": [True], "spans": [[0, 3]], "id": "b"},
    ]
    batch = lm.Collator(lm.TOKENIZER)(items)
    assert batch["weights"].tolist() == [[1, 0.5], [2, 0]] and str(batch["weights"].dtype) == "torch.float32"
    assert (
        batch["kept"].tolist() == [[True, False], [True, False]] and str(batch["kept"].dtype) == "torch.bool"
    )
    assert batch["spans"].tolist() == [[[0, 1], [1, 2]], [[0, 3], [0, 0]]] and batch["id"] == ["a", "b"]


def test_packed_it_equals_the_flattening_collator(lm, packer):
    from transformers import DataCollatorWithFlattening

    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    labelled = [*lm.documents(5), {"input_ids": [], "labels": []}, {"input_ids": [4], "labels": [4]}]
    for items in (labelled, [{"input_ids": np.array(item["input_ids"])} for item in labelled]):
        before = pickle.dumps(items)
        assert_same_batch(pickle.loads(pickle.dumps(packer))(items), theirs(items) | {"use_cache": False})
        assert pickle.dumps(items) == before


def test_items_that_were_padded_or_packed_already(packer):
    expected = packer([{"input_ids": ids} for ids in ([5, 6], [7], [8, 9])])
    padded = [([5, 6, 0], [1, 1, 0]), ([0, 0, 7], [0, 0, 1]), ([0], [0]), ([8, 9], [1, 1])]
    assert_same_batch(packer([{"input_ids": ids, "attention_mask": mask} for ids, mask in padded]), expected)
    packed = [([5, 6, 7], [0, 1, 0]), ([8, 9], [0, 1])]
    assert_same_batch(packer([{"input_ids": ids, "position_ids": at} for ids, at in packed]), expected)


def items_of_bins(items, width):
    bins = Bins([len(item["input_ids"]) for item in items], width)
    assert 1 < len(bins) < len(items)
    fields = {name: bins.pack(np.concatenate([item[name] for item in items])) for name in items[0]}
    return decollate(fields | {"position_ids": bins.positions, "attention_mask": bins.owners >= 0})


def use_flash_dispatch(model, monkeypatch):
    """Go through transformers' own dispatch, with plain attention in place of the two GPU kernels."""
    import torch
    from transformers import modeling_flash_attention_utils as flash

    def whole(q, k, v, softmax_scale=None, causal=False):
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, **_):
        calls.append(cu_seqlens_q.tolist())
        spans = itertools.pairwise(calls[-1])
        return torch.cat(
            [whole(q[None, a:b], k[None, a:b], v[None, a:b], softmax_scale, causal)[0] for a, b in spans]
        )

    calls, options = [], flash._lazy_define_process_function(varlen)
    kernels = (whole, varlen, None, None, None), (options, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    model.config._attn_implementation = "flash_attention_2"
    return calls


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_packed_loss_and_gradients_equal_the_unpacked(lm, kind, attention, monkeypatch):
    import torch

    model, items = lm.tiny(kind), lm.documents(6)

    def with_gradients(loss):
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = with_gradients(lm.mean_loss(model, items))
    if attention == "flash":
        calls = use_flash_dispatch(model, monkeypatch)
    else:
        model.set_attn_implementation(attention)
    collator = lm.Collator(lm.TOKENIZER, model, packed=True)
    batch = collator(items)
    torch.testing.assert_close(with_gradients(model(**batch).loss), expected)
    if attention == "flash":
        assert calls == [batch["cu_seq_lens_q"].tolist()] * model.config.num_hidden_layers
    binned = collator(items_of_bins(items, 16))
    torch.testing.assert_close(with_gradients(model(**binned).loss), expected)
    with pytest.raises(AssertionError):
        leaking = model(input_ids=batch["input_ids"], labels=batch["labels"])
        torch.testing.assert_close(with_gradients(leaking.loss), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mamba", "lfm2", "qwen3_next", "bloom"])
def test_the_trial_refuses_a_model_that_leaks_and_changes_nothing(lm, kind, dtype):
    import torch

    model = lm.tiny(kind).to(getattr(torch, dtype)).requires_grad_(dtype == "float32")
    model.get_input_embeddings().eval()

    def traces():
        modes = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        gradients = [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
        return modes, gradients, model.config._attn_implementation, torch.get_rng_state().tolist()

    before = traces()
    with torch.inference_mode():
        if kind in ("llama", "qwen3_moe"):
            lm.Collator(lm.TOKENIZER, model, packed=True)
        else:
            with pytest.raises(ValueError, match=r"(the one before it|sequences apart).*packed=False"):
                lm.Collator(lm.TOKENIZER, model, packed=True)
    assert traces() == before


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ([], ValueError, "items is empty"),
        ([{"text": "a"}], ValueError, r"items\[0\] has no input_ids"),
        ([{"input_ids": "a b"}], TypeError, "is a string"),
        ([{"input_ids": [1.5]}], TypeError, "must be integers"),
        ([{"input_ids": [1]}, {"input_ids": [2], "labels": [2]}], ValueError, r"items\[1\] has the fields"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [2], "labels": None}], TypeError, "NoneType"),
        ([{"input_ids": [1], "labels": None}, {"input_ids": [2], "labels": [1]}], TypeError, "NoneType"),
        ([{"input_ids": [1], "attention_mask": [1, 1]}], ValueError, "attention_mask is not as long"),
    ],
)
def test_bad_items(lm, packer, items, error, message):
    for collator in (lm.Collator(lm.TOKENIZER), packer):
        with pytest.raises(error, match=message):
            collator(items)


def test_what_cannot_be_packed_or_padded(lm, packer):
    for model, message in ((None, "needs the loaded model"), (lm.tiny("t5"), "no causal language model")):
        with pytest.raises(ValueError, match=message):
            lm.Collator(lm.TOKENIZER, model, packed=True)
    with pytest.raises(ValueError, match=r"items\[1\] has 1 labels for 2 input_ids"):
        packer([{"input_ids": [1], "labels": [1]}, {"input_ids": [1, 2], "labels": [3]}])
    with pytest.raises(ValueError, match="no token"):
        packer([{"input_ids": []}])
    tokenizer = make_tokenizer()
    tokenizer.pad_token = None
    with pytest.raises(ValueError, match="no padding token"):
        lm.Collator(tokenizer)([{"input_ids": [1]}])


@pytest.mark.needs("datasets")
def test_every_kind_of_dataset_gives_the_same_batches(lm, tmp_path):
    from datasets import Dataset
    from transformers import DataCollatorForSeq2Seq

    def batches(data, collator):
        trainer = lm.trainer_of(model, data, collator, tmp_path)
        lm.use_token_batches(lm.use_token_batches(trainer, 1000), 80)
        return [
            {name: values.tolist() for name, values in one.items()} for one in trainer.get_train_dataloader()
        ]

    model, items, tokenizer = lm.tiny("t5"), lm.documents(20, targets=True), make_tokenizer()
    ours = lm.Collator(tokenizer, pad_multiple=8)
    expected = batches(items, ours)
    assert max(np.size(batch["input_ids"]) + np.size(batch["labels"]) for batch in expected) <= 80
    table = Dataset.from_list([item | {"text": "unused"} for item in items[::-1]]).select(range(19, -1, -1))
    lazy = Dataset.from_dict({"labels": range(20)}).with_transform(
        lambda rows: {name: [items[row][name] for row in rows["labels"]] for name in items[0]}
    )
    for data in (table, table.with_format("torch"), lazy):
        assert batches(data, ours) == expected
    assert batches(items, DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)) == expected


@pytest.mark.needs("datasets")
def test_a_refusal_leaves_the_trainer_as_it_was(lm, tmp_path):
    from datasets import Dataset

    items = lm.documents(5)
    stream = Dataset.from_list(items).to_iterable_dataset()
    for data, message in ((stream, "iterable"), (None, "missing"), ([{"a": 1}], "Tokenize"), (items, "is 4")):
        trainer = lm.trainer_of(lm.tiny("llama"), data, lm.Collator(lm.TOKENIZER), tmp_path, max_steps=1)
        before = dict(vars(trainer))
        with pytest.raises(ValueError, match=message):
            lm.use_token_batches(trainer, 4)
        assert vars(trainer) == before


def test_a_subclass_keeps_its_own_loss(lm, tmp_path):
    class Constant(lm.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return 0 * model(**inputs).logits.sum() + 2

    trainer = lm.trainer_of(lm.tiny("llama"), lm.documents(9), lm.Collator(lm.TOKENIZER), tmp_path, Constant)
    assert lm.use_token_batches(trainer, 30).train().training_loss == pytest.approx(2, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_evaluation_go_on_working(lm, tmp_path):
    model, items = lm.tiny("llama"), lm.documents(9)
    options = {"dataloader_num_workers": 1, "per_device_eval_batch_size": 9, "num_train_epochs": 1}
    trainer = lm.trainer_of(model, items, lm.Collator(lm.TOKENIZER, model, packed=True), tmp_path, **options)
    assert lm.use_token_batches(trainer, 40).train().global_step == 2
    assert trainer.evaluate(items)["eval_loss"] == pytest.approx(lm.mean_loss(model, items).item(), rel=1e-5)


def test_a_class_label_does_not_replace_the_tokens_own(lm, packer):
    assert packer([{"input_ids": [3, 4], "label": 1}])["labels"].tolist() == [[-100, 4]]
    batch = lm.Collator(lm.TOKENIZER)([{"input_ids": [3, 4], "labels": [5, 6], "label": 1}])
    assert batch["labels"].tolist() == [[5, 6]] and "label" not in batch


def test_a_batch_of_one_is_not_taken_for_one_token(lm, packer, tmp_path):
    items = [{"input_ids": np.ones((1, 20), int)}]
    trainer = lm.trainer_of(lm.tiny("llama"), items, packer, tmp_path)
    for call in (lambda: packer(items), lambda: lm.use_token_batches(trainer, 8)):
        with pytest.raises(ValueError, match="return_tensors"):
            call()


def test_the_budget_counts_padding_to_a_fixed_length(lm, tmp_path):
    from transformers import DataCollatorForSeq2Seq

    collator = DataCollatorForSeq2Seq(make_tokenizer("right"), padding="max_length", max_length=32)
    trainer = lm.trainer_of(lm.tiny("llama"), [{"input_ids": [3, 4]}] * 8, collator, tmp_path)
    loader = lm.use_token_batches(trainer, 64).get_train_dataloader()
    assert [batch["input_ids"].shape for batch in loader] == [(2, 32)] * 4


def test_a_row_is_refused_where_its_places_would_count(lm):
    from transformers import AutoModelForCausalLM, Llama4TextConfig

    sizes = dict.fromkeys(("hidden_size", "head_dim", "intermediate_size", "intermediate_size_mlp"), 8)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 4}
    model = AutoModelForCausalLM.from_config(
        Llama4TextConfig(vocab_size=32, floor_scale=16, **sizes, **heads)
    )
    collator = lm.Collator(lm.TOKENIZER, model, packed=True)
    assert collator([{"input_ids": [3] * 5}] * 3)["input_ids"].shape == (1, 15)
    with pytest.raises(ValueError, match="Beyond 15 tokens"):
        collator([{"input_ids": [3] * 8}] * 2)
