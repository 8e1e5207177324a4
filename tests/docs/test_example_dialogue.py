import json

import pytest
import torch

from examples import dialogue_gru, real_tokens


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_loss_falls(tmp_path):
    dialogues = [
        [f"A table in {city}, please.", "", f"Booked in {city}."] for city in ("Oslo", "Lima", "Pune")
    ]
    path = tmp_path / "dialogues.jsonl"
    path.write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in [*dialogues * 20, [], [""]]))
    options = "--epochs 2 --batch-size 3 --workers 1 --vocabulary 20 --width 16"
    first, last = dialogue_gru.main([str(path), *options.split()])
    assert last < first / 2


def test_a_word_is_predicted_only_from_earlier_words_of_its_dialogue():
    torch.manual_seed(0)
    model = dialogue_gru.DialogueModel(10, 8)
    before, after = (model(*dialogue_gru.make_batch([[[1, word, 3], [], [4]], [[5, 6]]])) for word in (2, 9))
    assert (before - after).abs().amax(dim=1).gt(1e-5).tolist() == [False, False, True, True, False, False]


def test_the_share_of_real_tokens(tmp_path, capsys):
    path = tmp_path / "dialogues.jsonl"
    lines = [json.dumps({"turns": ["word " * (count - 1), "end"]}) for count in (7, 1, 1, 7, 4, 4)]
    path.write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    shares = real_tokens.main([str(path), "--width", "8", "--batch-size", "6"])
    assert shares == {"padding": 24 / 42, "batches by length": 24 / 42, "packing": 1}
    assert real_tokens.main([str(path), "--width", "8", "--batch-size", "2"])["batches by length"] == 24 / 30
    assert "packing: 100.0% real tokens, in 2 batches" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        real_tokens.main([str(path), "--width", "6"])
    assert "pass --width 7 or more" in capsys.readouterr().err


@pytest.mark.parametrize("example", [dialogue_gru, real_tokens])
@pytest.mark.parametrize(
    ("third_line", "cause"),
    [
        (b'{"turns": ["Hi"', ", line 3: not JSON"),
        (b'["Hi"]', ', line 3: no "turns"'),
        (b'{"text": "Hi"}', ', line 3: no "turns"'),
        (b'{"turns": "Hi"}', ', line 3: no "turns"'),
        (b'{"turns": [{"text": "Hi"}]}', ', line 3: no "turns"'),
        (b'{"turns": ["caf\xe9"]}', ", line 3: 'utf-8' codec"),
        (None, " holds no words"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, capsys, example, third_line, cause):
    path = tmp_path / "dialogues.jsonl"
    path.write_bytes(b'{"turns": ["Hi"]}\n\n' + third_line if third_line else b"")
    with pytest.raises(SystemExit):
        example.main([str(path)])
    message = capsys.readouterr().err
    assert f"{path}{cause}" in message and dialogue_gru.FORM in message
