"""Reads chats from JSONL, and packs them into rows in which only the answers are labels."""

import json
import sys
from typing import NamedTuple

import numpy as np

from examples.plumbing import IGNORED

ROLES = ("system", "user", "assistant")
_CALLS = ("tool_calls", "function_call")
_FORMAT = 'it must be {"messages": [{"role": ..., "content": ...}, ...]}'


class Rows(NamedTuple):
    """`labels` hold each token's successor, or `IGNORED`. Each chat of a row has a segment id."""

    tokens: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray | None = None


def _check_message(message):
    if not isinstance(message, dict):
        raise ValueError(_FORMAT)
    if calls := [name for name in _CALLS if message.get(name)]:
        raise ValueError(f"it has `{calls[0]}`, which this example cannot train on")
    if (role := message.get("role")) not in ROLES:
        raise ValueError(f"a `role` must be one of {', '.join(ROLES)}, got {role!r}")
    if not isinstance(content := message.get("content"), str):
        raise ValueError(f"a `content` must be a string, got {content!r}")
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f"a `weight` must be 0 or 1, got {message['weight']!r}")
    content.encode()  # JSON can hold half of a surrogate pair, which is no text.


def _messages(line):
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg} at column {error.colno}). Put each chat on one line"
        ) from None
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(_FORMAT)
    for message in messages:
        _check_message(message)
    return messages


def _shared_length(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _answers(messages, text, tokenizer):
    """Yields the characters of `text` that each answer takes, with the mark of its end."""
    for i, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if i == 0:
            raise ValueError("it opens with the assistant. Put a system or user message first")
        before, through = (
            tokenizer.render(messages[:i], True),
            tokenizer.render(messages[: i + 1], False),
        )
        start, end = (_shared_length(text, part) for part in (before, through))
        if message["content"].strip() not in text[start:end]:
            raise ValueError(f"the model's chat template rewrites message {i + 1}")
        yield start, len(text[:end].rstrip())


def _encoded(messages, tokenizer):
    """The tokens of one chat, and for each itself if it is part of an answer, or else `IGNORED`."""
    text = tokenizer.render(messages, False) if messages else ""
    if not (answers := list(_answers(messages, text, tokenizer))):
        raise ValueError("it has no message from the assistant that counts")
    tokens, spans = tokenizer.with_spans(text)
    counts = (any(a < end and b > start for start, end in answers) for a, b in spans)
    return tokens, [token if flag else IGNORED for token, flag in zip(tokens, counts, strict=True)]


def read(text, tokenizer, length):
    """The tokens and labels of each line's chat, cut to `length`. An error names its line."""
    chats, skipped = [], 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            tokens, targets = _encoded(_messages(line), tokenizer)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        labels = targets[1 : length + 1]
        if set(labels) <= {IGNORED}:
            skipped += 1
        else:
            chats.append((tokens[: len(labels)], labels))
    if not chats:
        raise ValueError("no answer starts within --length tokens; raise it")
    if skipped:
        print(f"skipped chats, whose answers start beyond --length: {skipped}", file=sys.stderr)
    return chats


def packed(chats, length):
    """Fills rows in order. A chat is never split, and padding has the segment id 0."""
    rows, used = [], length
    for number, (tokens, labels) in enumerate(chats, 1):
        if used + len(tokens) > length:
            rows.append(np.int32([[0], [IGNORED], [0]]).repeat(length, 1))
            used = 0
        rows[-1][:, used : used + len(tokens)] = tokens, labels, [number] * len(tokens)
        used += len(tokens)
    return Rows(*np.stack(rows, 1))


def unpacked(rows):
    """The same chats, one to a row."""
    chats = (rows.segment_ids == number for number in np.setdiff1d(rows.segment_ids, [0]))
    alone = (packed([(rows.tokens[own], rows.labels[own])], rows.tokens.shape[1]) for own in chats)
    return Rows(*map(np.concatenate, zip(*alone, strict=True)))
