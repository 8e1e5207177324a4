import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraysample import Packer
from tests.support.batching import JAX, TORCH


@st.composite
def nested_lists(draw):
    depth = draw(st.integers(2, 4))
    strategy = st.integers(-99, 99)
    for _ in range(depth):
        strategy = st.lists(strategy, max_size=3)
    return draw(strategy), tuple("abcde"[:depth])


def entries(nested, depth):
    return nested if depth == 0 else [entry for member in nested for entry in entries(member, depth - 1)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(nested_lists())
def test_any_depth_matches_recursion(case):
    nested, levels = case
    lengths = [[len(entry) for entry in entries(nested, depth)] for depth in range(len(levels) - 1)]
    built = Packer(nested, levels)
    for packer in (built, Packer.from_lengths(lengths, levels), pickle.loads(pickle.dumps(built))):
        assert packer.flatten(nested, levels[-1]).tolist() == entries(nested, len(levels) - 1)
        for inner in range(len(levels)):
            for outer in range(inner):
                expected = [len(entries(entry, inner - outer - 1)) for entry in entries(nested, outer)]
                assert packer.sequences(levels[inner], per=levels[outer]).lengths.tolist() == expected


def test_empty_rounds_and_dialogues_keep_their_place():
    words = Packer([[[1, 2], [], [3]], [[4]]]).sequences("word", per="round")
    assert words.expand([10, 11, 12, 13]).tolist() == [10, 10, 12, 13]
    assert Packer([[[1]], [], [[2]]]).sequences("word", per="dialog").expand([0, 1, 2]).tolist() == [0, 2]


@pytest.mark.parametrize("dialogs", [[], [[]], [[[]]]])
@pytest.mark.parametrize("make", [np.asarray, TORCH, JAX])
def test_nothing_gives_empty_results(dialogs, make):
    packer = Packer(dialogs)
    tokens, words = make(packer.flatten(dialogs, "word")), packer.sequences("word", per="round")
    assert [tuple(field.shape) for field in words.pack(tokens)] == [(0,)] * 4
    assert words.unpack(words.pack(tokens)).shape == words.unpad(words.pad(tokens)).shape == (0,)
    assert words.pad(tokens).data.shape == (len(entries(dialogs, 1)), 0)


@pytest.mark.needs("torch")
def test_two_level_gru_matches_a_loop_over_sequences():
    import torch

    dialogs = [[[1, 2], [], [3, 4, 5]], [], [[6]], [[]], [[7, 8], [9, 1]]]
    torch.manual_seed(0)
    embedding, word_gru, round_gru = torch.nn.Embedding(10, 3), torch.nn.GRU(3, 4), torch.nn.GRU(4, 5)
    initial = torch.randn(len(dialogs), 5, requires_grad=True)

    packer = Packer(dialogs)
    words, rounds = packer.sequences("word", per="round"), packer.sequences("round", per="dialog")
    _, last_words = word_gru(words.pack(embedding(torch.from_numpy(packer.flatten(dialogs, "word")))))
    states, last = round_gru(rounds.pack(words.fill_empty(last_words[0])), rounds.drop_empty(initial)[None])
    ours = rounds.unpack(states), rounds.fill_empty(last[0])

    all_states, finals = [], []
    for dialog, state in zip(dialogs, initial, strict=True):
        for turn in dialog:
            summary = word_gru(embedding(torch.tensor(turn)))[1] if turn else torch.zeros(1, 4)
            state = round_gru(summary, state[None])[1][0]
            all_states.append(state)
        finals.append(state if dialog else torch.zeros(5))
    looped = torch.stack(all_states), torch.stack(finals)

    def gradients(results):
        return torch.autograd.grad(sum(x.square().sum() for x in results), [embedding.weight, initial])

    torch.testing.assert_close(ours, looped)
    torch.testing.assert_close(gradients(ours), gradients(looped))


def test_flatten_at_each_level_and_with_further_axes():
    packer = Packer([[[1, 2], []], [[3]]])
    assert packer.flatten([True, False], "dialog").dtype == bool
    assert packer.flatten([["user", "system"], ["user"]], "round").tolist() == ["user", "system", "user"]
    assert packer.flatten([[[1, 2], [3, 4]], [[5, 6]]], "round").tolist() == [[1, 2], [3, 4], [5, 6]]
    assert packer.flatten([[[1, 2.5], []], [[True]]], "word").tolist() == [1, 2.5, 1]
    assert packer.flatten([[[1, 2**63 + 1], []], [[3]]], "word").tolist() == [1, 2**63 + 1, 3]


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_arrays_may_stand_for_lists(make):
    for dialogs in (
        [[make([1, 2]), []], [make([3, 4])]],
        [[[make(1), make(2)], []], [[3, 4]]],
        [make([[1, 2]]), [[], (3, 4)]],
        make([[[1, 2]], [[3, 4]]]),
    ):
        tokens = Packer(dialogs).flatten(dialogs, "word")
        assert (type(tokens), tokens.dtype, tokens.tolist()) == (type(make(1)), make(1).dtype, [1, 2, 3, 4])


def test_object_arrays_stand_for_lists():
    dialogs = [np.array([np.array([1, 2]), np.array([3])], object)]
    assert Packer(dialogs).flatten(dialogs, "word").tolist() == [1, 2, 3]


@pytest.mark.needs("torch")
def test_flatten_keeps_gradients():
    import torch

    rows = torch.ones(3, 2, requires_grad=True)
    dialogs = [[rows[:2] * 2, []], [[rows[2] * 3]]]
    Packer(dialogs).flatten(dialogs, "word").sum().backward()
    assert rows.grad.tolist() == [[2, 2], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ([[[1], [2, 3]]], ValueError, r"dialogs\[0\]\[0\] has length 1 but the packer was built for 2"),
        ([[[1, 2]], [[3]]], ValueError, "dialogs has length 2"),
        ([[[1, 2], [3], []]], ValueError, r"dialogs\[0\] has length 3"),
        ([[[1, 2], 3]], TypeError, r"dialogs\[0\]\[1\] is a single number"),
        ([[[1, 2], [None]]], TypeError, r"dialogs\[0\]\[1\]\[0\] is of type NoneType"),
        ([[[1, "2"], [3]]], TypeError, r"dialogs\[0\]\[0\]\[1\] is of type str"),
        ([[[1, 2], [[3]]]], ValueError, r"dialogs\[0\]\[1\]\[0\] has shape \(1,\)"),
        ([[[-1, 2], [2**63]]], ValueError, r"dialogs\[0\]\[1\]\[0\] is 9223372036854775808"),
        ([[np.ones((2, 3)), np.ones((1, 4))]], ValueError, r"dialogs\[0\]\[1\] has rows of shape \(4,\)"),
    ],
)
def test_flatten_checks_the_nesting(other, error, message):
    with pytest.raises(error, match=message):
        Packer([[[1, 2], [3]]]).flatten(other, "word")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Packer([[[1], "not split"]]), TypeError, r"dialogs\[0\]\[1\] is a string"),
        (lambda: Packer([{"turns": []}]), TypeError, r"dialogs\[0\] is of type dict"),
        (lambda: Packer([[1, 2]]), TypeError, r"dialogs\[0\]\[0\] is a single number"),
        (lambda: Packer([], levels="ab"), TypeError, "tuple of names"),
        (lambda: Packer([], levels=["a"]), ValueError, "from 2 to 64"),
        (lambda: Packer([], levels=["a", "a"]), ValueError, "different names"),
        (lambda: Packer([], levels=list(map(str, range(65)))), ValueError, "from 2 to 64"),
        (lambda: Packer([]).flatten([], "turn"), ValueError, "level is 'turn'"),
        (lambda: Packer([]).sequences("round", per="word"), ValueError, "must come before"),
        (lambda: Packer([]).sequences("word", per="word"), ValueError, "must come before"),
        (lambda: Packer.from_lengths([[1]]), ValueError, "need 2"),
        (lambda: Packer.from_lengths([[2], [1]]), ValueError, "one length for each round"),
        (lambda: Packer.from_lengths([[1], [-1]]), ValueError, r"lengths\[1\]\[0\] is -1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_an_empty_array_decides_neither_dtype_nor_shape(make):
    for full in (make([1, 2]), make([[1, 2], [3, 4]])):
        dialogs = [[make([]), full], [make([])]]
        tokens = Packer(dialogs).flatten(dialogs, "word")
        assert (tokens.dtype, tokens.tolist()) == (full.dtype, full.tolist())


@pytest.mark.needs("torch")
def test_torchs_default_device_does_not_leak_in():
    import torch

    dialogs = [[torch.tensor([1, 2]), [3]], [[]]]
    with torch.device("meta"):
        assert Packer(dialogs).flatten(dialogs, "word").tolist() == [1, 2, 3]


def test_a_pickle_holds_the_lengths_and_no_indices():
    packer = Packer.from_lengths([[2], [2000, 3]])
    packer.note, _ = "kept", packer.sequences("word", per="round").owners
    stored = pickle.dumps(packer)
    assert len(stored) < 600 and b"arraysample." not in stored
    assert (repr(pickle.loads(stored)), pickle.loads(stored).note) == (repr(packer), "kept")
