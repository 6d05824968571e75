"""Reads a calibration file: plain text, or JSON records of text or chat."""

import json
import re
from pathlib import Path
from typing import Any

Chat = list[dict[str, str]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_samples(path: Path) -> list[str | Chat]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if path.suffix.lower() not in _JSON_SUFFIXES and not _STARTS_AS_JSON.match(text):
        return [text.strip()]
    samples, at, decoder = list[str | Chat](), 0, json.JSONDecoder()
    while start := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
            is_array = isinstance(value, list) and not _is_chat(value)
            samples += map(_sample_of, value if is_array else [value])
        except ValueError as error:
            line = text.count("\n", 0, start.start()) + 1
            raise ValueError(f"{path} has a bad record from line {line}: {error}") from None
    return samples


def text_of(samples: list[str | Chat], tokenizer: Any) -> str:
    """Chats are written as the model will meet them."""
    texts = []
    for sample in samples:
        if isinstance(sample, str):
            texts.append(sample)
        elif tokenizer.chat_template is None:
            texts.append("\n".join(message["content"] for message in sample))
        else:
            try:
                texts.append(tokenizer.apply_chat_template(sample, tokenize=False))
            except Exception as error:  # A template raises whatever it likes.
                raise ValueError(f"the model's chat template refuses a sample: {error}") from None
    return "\n\n".join(filter(str.strip, texts))


def _fields(record: Any) -> dict[str, Any]:
    items = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in items if value is not None}


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(_fields(m).keys() & {"role", "from"} for m in value)


def _sample_of(record: Any) -> str | Chat:
    fields = _fields(record)
    sample = fields.get("text", fields.get("messages", fields.get("conversations", record)))
    if isinstance(sample, str):
        return sample
    if not _is_chat(sample):
        raise ValueError(f'it must have "text" or "messages", and is {json.dumps(record):.60}')
    return [*map(_message_of, map(_fields, sample))] or ""


def _message_of(fields: dict[str, Any]) -> dict[str, str]:
    role = str(fields.get("role", fields.get("from"))).lower()
    content = fields.get("content", fields.get("value", ""))
    if isinstance(content, list):  # Parts, of which only text can be used.
        content = "".join(str(_fields(part).get("text", "")) for part in content)
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": str(content)}
