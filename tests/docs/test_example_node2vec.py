import re
import runpy
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the example on a file of these bytes, or on none, and return what it printed."""

    def run(content, *options):
        path = tmp_path / "edges.tsv"
        if content is not None:
            path.write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["example", str(path), *map(str, options)])
        runpy.run_path(str(ROOT / "examples" / "random_walk_embeddings.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_walks_separate_two_islands(run):
    edges = [
        f"{side}{a}\t{side}{b}\t{1 + a % 3}" for side in "LR" for a in range(12) for b in range(12) if a != b
    ]
    text = "\n".join(["source\ttarget\tweight", *edges, "L0\tLend\t1", "L1\tR1\t0"])
    output = run(text.encode(), "--steps", 40, "-p", 0.5, "-q", 4, "--show", "L3", "R3")
    assert "25 nodes, 266 edges, 1 dead ends" in output
    assert re.search(r"^L3:( L\w+){6}\nR3:( R\w+){6}$", output, re.MULTILINE)


def test_a_spreadsheets_file_without_a_header_in_which_a_node_has_an_edge_to_every_node(run):
    output = run(
        '\ufeff"b"\t"""é"\t"1"\t\r\n\t\t\r\nb\tb\t2e0\tnote\r\n'.encode(), "--steps", 1, "--show", "b"
    )
    assert output.startswith("2 nodes, 2 edges, 1 dead ends") and output.endswith('b: "é\n')


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b"source,target,weight\na,b,1\n", ", line 1: "),
        (b"a,b,1\n", ", line 1: "),
        (b"a\tb\t-1\nb\ta\t1\n", ", line 1: "),
        (b"a\tb\t1\n\nb\ta\n", ", line 3: "),
        (b"id\tsource\ttarget\tweight\n0\t1\t2\t3\n", ", line 1: "),
        (b'a\t"b\t1\nb\ta\t1\n', ": unexpected end"),
        (b"a\tb\t1\n\ta\t1\n", ", line 2: "),
        (b"a\tb\t1\nb\ta\tmany\n", ", line 2: "),
        (b"a\tb\t1\nb\ta\tnan\n", ", line 2: "),
        (b"a\tb\t1\nb\ta\tinf\n", ", line 2: "),
        (b"a\tb\t1\n\xe9\ta\t1\n", ": .utf-8. codec"),
        (b"source\ttarget\tweight\na\tb\t0\n", " has no edge"),
        (b"", " has no edge"),
        (None, ": .*No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_the_form(run, content, place):
    with pytest.raises(SystemExit, match=rf"edges\.tsv{place}.*source<TAB>target<TAB>weight"):
        run(content)
