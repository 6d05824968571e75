"""Calibration files, as people save them."""

import json
import types

import pytest

from sprat.cli.texts import read_samples, text_of

CHAT = [{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": "Hi\u2028there"}]
SAMPLES = ["First\nline", CHAT]
RECORDS = [{"text": SAMPLES[0], "id": 1}, {"messages": CHAT}]
SHAREGPT = [{"from": "human", "value": "Héllo"}, {"from": "gpt", "value": CHAT[1]["content"]}]
PARTS = [{"role": "User", "content": [{"type": "text", "text": "Héllo"}]}, CHAT[1]]


def lines(records, between="\n"):
    return between.join(json.dumps(record, ensure_ascii=False) for record in records)


FILES = {
    "plain.jsonl": lines(RECORDS),
    "windows.JSONL": "\ufeff" + lines(RECORDS, "\r\n") + "\r\n",
    "gaps.ndjson": "\n" + lines(RECORDS, "\n  \n\n"),
    "misnamed.txt": lines(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "bare.jsonl": lines(SAMPLES),
    "capitals.jsonl": lines([{"Text": SAMPLES[0]}, {"text": None, "Messages": PARTS}]),
    "sharegpt.json": json.dumps([RECORDS[0], {"conversations": SHAREGPT}]),
}


@pytest.mark.parametrize("name", FILES)
def test_records_give_their_text_or_messages(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_samples(tmp_path / name) == SAMPLES


@pytest.mark.parametrize("text", ["Plain\n\nwords.", "[1] A footnote.", "{braces} in prose"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n  \r\n"])
def test_other_text_is_taken_as_it_is(text, end, tmp_path):
    (tmp_path / "text").write_text(end + text + end)
    assert read_samples(tmp_path / "text") == [text]


@pytest.mark.parametrize(
    ("bad", "words"), [('{"text": "cut', "Unterminated"), ('{"prompt": "a"}', 'must have "text"')]
)
def test_a_bad_record_is_named_by_its_line(bad, words, tmp_path):
    (tmp_path / "data.jsonl").write_text(f"{lines(RECORDS)}\n\n{bad}")
    with pytest.raises(ValueError, match=f"from line 4: .*{words}"):
        read_samples(tmp_path / "data.jsonl")


def test_chats_go_through_the_template_if_there_is_one():
    tokenizer = types.SimpleNamespace(chat_template=None)
    assert text_of(SAMPLES, tokenizer) == "First\nline\n\nHéllo\nHi\u2028there"
    tokenizer.chat_template = "roles"
    tokenizer.apply_chat_template = lambda chat, tokenize: " ".join(m["role"] for m in chat)
    assert text_of(SAMPLES, tokenizer) == "First\nline\n\nuser assistant"
