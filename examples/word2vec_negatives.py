"""Word2vec's negative sampling, straight into torch.

    python examples/word2vec_negatives.py COUNTS

COUNTS has one `word count` pair a line. It holds no sentences, so the pairs of centre and context words
here are drawn at random; in your own program they come from the corpus.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from arraysample import AliasSampler


def read_counts(path: Path) -> tuple[list[str], np.ndarray]:
    form = "expected UTF-8 lines of `word count`, with a space or tab before a count of 0 or more"
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}; {form}") from None
    words, counts = [], []
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                word, count = text.rsplit(maxsplit=1)
                if not 0 <= float(count) < math.inf:
                    raise ValueError(count)
                words.append(word)
                counts.append(float(count))
        except ValueError:
            found = line[:80].decode(errors="replace")
            raise SystemExit(f"{path}, line {number}: {form}; found {found!r}") from None
    if np.count_nonzero(counts) < 2:
        raise SystemExit(f"{path} has fewer than two words with a count above 0; {form}")
    return words, np.array(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    words, counts = read_counts(arguments.counts)
    corpus = AliasSampler(counts, device=arguments.device, framework="torch", seed=0)
    noise = AliasSampler(counts**0.75, device=arguments.device, framework="torch", seed=1)

    start = time.perf_counter()
    shares = torch.bincount(noise.sample(10**7), minlength=len(words)) / 10**7
    print(
        f"{len(words):,} words; drew and counted 10 million negatives in {time.perf_counter() - start:.2f} s"
    )
    for word in np.argsort(-counts)[:5]:
        print(f"  {words[word]:<12} expected {noise.probabilities(word):.5f}   drawn {shares[word]:.5f}")

    torch.manual_seed(0)
    tables = [torch.nn.Embedding(len(words), 32, sparse=True, device=arguments.device) for _ in range(2)]
    for table in tables:
        torch.nn.init.normal_(table.weight, std=0.1)
    optimizer = torch.optim.SparseAdam([table.weight for table in tables], lr=0.02)
    for step in range(arguments.steps):
        centres, contexts = corpus.sample((2, 1024))
        negatives = noise.sample((1024, 5), exclude=contexts[:, None])  # Never the row's own positive.
        scores = (tables[1](torch.cat([contexts[:, None], negatives], 1)) @ tables[0](centres)[..., None])[
            ..., 0
        ]
        loss = -(logsigmoid(scores[:, 0]) + logsigmoid(-scores[:, 1:]).sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == arguments.steps - 1:
            print(f"step {step:>4}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
