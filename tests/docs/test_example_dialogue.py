import json

import pytest
import torch

from examples import dialogue_gru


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
