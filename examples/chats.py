"""Reads chats from JSONL, and packs them into rows in which only the answers are labels."""

import json
from typing import NamedTuple

import numpy as np

from examples.plumbing import IGNORED

ROLES = ("system", "user", "assistant")


class Rows(NamedTuple):
    """`labels` hold each token's successor, or `IGNORED`. Each chat of a row has a segment id."""

    tokens: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray | None = None


def _is_message(message):
    is_dict = isinstance(message, dict)
    return is_dict and message.get("role") in ROLES and isinstance(message.get("content"), str)


def _messages(line):
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg} at column {error.colno})") from None
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError(
            'it must be {"messages": [{"role": ..., "content": ...}, ...]}, where a role is one of '
            f"{', '.join(ROLES)} and a content is a string"
        )
    return messages


def _encoded(messages, encode, length):
    """The tokens of one chat in the ChatML format, and their labels. A long chat is cut."""
    tokens, targets = [], []
    for message in messages:
        pieces = f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"
        for ids, counts in zip(
            map(encode, pieces), (False, message["role"] == "assistant", False), strict=True
        ):
            tokens += ids
            targets += ids if counts else [IGNORED] * len(ids)
    labels = targets[1 : length + 1]
    if set(labels) <= {IGNORED}:
        has_answer = set(targets) - {IGNORED}
        raise ValueError(
            "no answer starts within --length tokens; raise it"
            if has_answer
            else "it has no message from the assistant"
        )
    return tokens[: len(labels)], labels


def read(text, encode, length):
    """The tokens and labels of each line's chat. A `ValueError` names the first bad line."""
    chats = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                chats.append(_encoded(_messages(line), encode, length))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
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
