"""The word2vec example's reader names the file, the line and the form that it expects."""

import pytest

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1\n\nb,2\n", "counts.txt, line 3: .*`word count`.*found 'b,2'"),
        (b"a 1\nb -2\n", "line 2: .*0 or more"),
        (b"a nan\n", "line 1"),
        (b"a 1\ncaf\xe9 2\n", "line 2: expected UTF-8"),
        (b"", "counts.txt has fewer than two words.*`word count`"),
        (None, "counts.txt: No such file"),
    ],
)
def test_a_bad_file(tmp_path, content, message):
    from examples.word2vec_negatives import read_counts

    path = tmp_path / "counts.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_counts(path)
