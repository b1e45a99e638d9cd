"""Reads chats from JSON, and packs them into rows in which only the answers are labels."""

import json
import re
import sys
from typing import NamedTuple

import numpy as np

from examples.plumbing import IGNORED

ROLES = ("system", "user", "assistant")
_SWITCHES = ("weight", "train")  # Either leaves an answer out if it is 0 or false.
_DESCRIPTIVE = re.compile(r"(\w+_)?id|uuid|source|category|metadata")
_NOT_BLANK = re.compile(r"\S")
_FORMAT = 'it must be {"messages": [{"role": ..., "content": ...}, ...]}'


class Rows(NamedTuple):
    """`labels` hold each token's successor, or `IGNORED`. Each chat of a row has a segment id."""

    tokens: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray | None = None


def _check_fields(owner, fields, known):
    """Refuses a field that is set and that nothing would read, since it may change the chat."""
    unread = [name for name, value in fields.items() if value not in (None, "", [], {})]
    unread = [name for name in unread if name not in known and not _DESCRIPTIVE.fullmatch(name)]
    if unread:
        raise ValueError(
            f"{owner} has `{unread[0]}`, which this example cannot train on. If that has no "
            f"bearing on the chat, pass --ignore-field {unread[0]}"
        )


def _checked(message, ignored):
    """The message's role and content, and whether it is trained on."""
    if not isinstance(message, dict):
        raise ValueError(_FORMAT)
    _check_fields("a message", message, ("role", "content", *_SWITCHES, *ignored))
    if (role := message.get("role")) not in ROLES:
        raise ValueError(f"a `role` must be one of {', '.join(ROLES)}, got {role!r}")
    if not isinstance(content := message.get("content"), str):
        raise ValueError(f"a `content` must be a string, got {content!r}")
    for name in _SWITCHES:
        if message.get(name) not in (None, 0, 1):
            raise ValueError(f"a `{name}` must be 0, 1, false or true, got {message[name]!r}")
    switches = [message.get(name) for name in _SWITCHES]
    if role != "assistant" and message.get("train"):
        raise ValueError(f"`train` is set for the {role}, and only the assistant is trained on")
    content.encode()  # JSON can hold half of a surrogate pair, which is no text.
    return {"role": role, "content": content, "counts": role == "assistant" and 0 not in switches}


def _messages(record, ignored):
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(_FORMAT)
    _check_fields("it", record, ("messages", "system", *ignored))
    messages = [_checked(message, ignored) for message in messages]
    if not record.get("system") or "system" in ignored:
        return messages
    system = _checked({"role": "system", "content": record["system"]}, ())
    if messages and messages[0]["role"] == "system" and messages[0] != system:
        raise ValueError("it has both `system` and another system message. Keep one of them")
    return messages if messages[:1] == [system] else [system, *messages]


def _records(text):
    """Yields each chat's place and its record. A chat may take several lines, or be in an array."""
    end, line = 0, 1
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = json.JSONDecoder().raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {line}: it is not JSON ({error.msg} at line {error.lineno}, column "
                f"{error.colno})"
            ) from None
        if isinstance(value, list) and value:
            yield from (
                (f"chat {n} of the array at line {line}", v) for n, v in enumerate(value, 1)
            )
        else:
            yield f"line {line}", value
        line += text.count("\n", found.start(), end)


def _shared_length(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _answers(messages, text, tokenizer):
    """Yields the characters of `text` that each answer takes, with the mark of its end."""
    for i, message in enumerate(messages):
        if not message["counts"]:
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


def read(text, tokenizer, length, ignored_fields=()):
    """The tokens and labels of each chat, cut to `length`. An error names its place."""
    chats, skipped = [], 0
    for place, record in _records(text):
        try:
            tokens, targets = _encoded(_messages(record, ignored_fields), tokenizer)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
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
