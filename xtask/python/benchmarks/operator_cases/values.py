"""Control flow, sequences and strings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.operator_cases.case import BLOCK, Case, graph, i64, indices, node

ROWS = (1000, 1024)
SPLIT = "rows = SplitToSequence<keepdims = 0>(x)"


def control() -> Iterator[Case]:
    branches = "then_branch = a () => (float[] z) { z = Relu(x) }, else_branch = b () => (float[] z) { z = Neg(x) }"
    yield graph("If", f"y = If<{branches}>(flag)", flag=np.array(True), x=BLOCK)
    steps = "again = Identity(go) new = Tanh(old)"
    body = f"(int64 trip, bool go, float[1024] old) => (bool again, float[1024] new) {{ {steps} }}"
    yield graph("Loop", f"y = Loop<body = b {body}>(trips, go, x)", trips=i64(1000), go=np.array(True), x=(1024,))
    body = "(float[1024] old, float[1024] row) => (float[1024] new, float[1024] z) { new = Add(old, row) z = Neg(new) }"
    yield graph("Scan", f"last, y = Scan<num_scan_inputs = 1, body = b {body}>(first, x)", first=(1024,), x=ROWS)


def sequences() -> Iterator[Case]:
    yield graph("SplitToSequence", f"{SPLIT} y = ConcatFromSequence<axis = 0>(rows)", x=ROWS)
    edits = "made = SequenceConstruct(x, x, x) less = SequenceErase(made, at) more = SequenceInsert(less, x, at)"
    yield graph("SequenceInsert", f"{edits} y = SequenceAt(more, at)", x=BLOCK, at=i64(1))
    body = "(float[] row) => (float[] z) { z = Relu(row) }"
    yield graph(
        "SequenceMap", f"{SPLIT} all = SequenceMap<body = b {body}>(rows) y = ConcatFromSequence<axis = 0>(all)", x=ROWS
    )
    steps = "again = Identity(go) row = SequenceAt(rows, trip) new = SequenceInsert(old, row)"
    body = f"(int64 trip, bool go, seq(float[]) old) => (bool again, seq(float[]) new) {{ {steps} }}"
    loop = f"trips = SequenceLength(rows) none = SequenceEmpty() all = Loop<body = b {body}>(trips, yes, none)"
    yield graph("Loop-appends", f"{SPLIT} {loop} y = ConcatFromSequence<axis = 0>(all)", x=ROWS, yes=np.array(True))


def sentences(_: type) -> Any:
    return np.array([f"Word{number} and some more text {number * 7}" for number in range(10000)])


def strings() -> Iterator[Case]:
    text = (str,)
    yield from node("StringNormalizer", [sentences], types=text, case_change_action="LOWER", locale="C.UTF-8")
    yield from node("RegexFullMatch", [sentences], types=text, pattern="Word1.*")
    yield from node("StringConcat", [sentences, sentences], types=text)
    yield from node("StringSplit", [sentences], types=text, outputs=2)
    yield from node("Equal-strings", [sentences, sentences], types=text)
    pool = [*range(500), *(word for first in range(500) for word in (first, first * 7 % 500))]
    grams: dict[str, Any] = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 500]}
    words = [indices(600, 200, 100)]
    yield from node("TfIdfVectorizer", words, mode="TF", ngram_indexes=list(range(1000)), pool_int64s=pool, **grams)


def cases() -> list[Case]:
    return [*control(), *sequences(), *strings()]
