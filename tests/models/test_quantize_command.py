import os
import re
import shutil
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import sprat
from checkpoint_edits import cut, edit_tensors
from interruptions import contents, left_by_kills, room_for
from sprat.cli.main import main
from support import TESTS, tiny_llama
from tiny_models import tiny_model


@pytest.fixture
def floats(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments), "--device=cpu"])


def test_a_calibrated_model_is_saved_with_its_tokenizer_and_a_report(
    real_model_folder, tmp_path, capsys
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
    tiny_llama(vocab_size=len(tokenizer), max_position_embeddings=64).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text, out = tmp_path / "text.txt", tmp_path / "new" / "out"
    text.write_text("Too short.")
    assert quantize(tmp_path, out, "--format=w4a16-2:4", "--calibration", text) == 1
    assert "3 tokens, and at least 64 are needed" in capsys.readouterr().err
    text.write_text(topics["assignment"], encoding="utf-8-sig")
    assert quantize(tmp_path, out, "--format=w4a16-2:4", "--calibration", text) == 0
    output = capsys.readouterr()
    assert "14/14" in output.err and "size (MB)" in output.out and "\nperplexity" in output.out
    assert "format=w4a16-2:4" in str(sprat.load(out))
    assert transformers.AutoTokenizer.from_pretrained(out)("sky") == tokenizer("sky")


def test_options_reach_the_layers_and_nothing_is_overwritten_unasked(floats, tmp_path, capsys):
    out = tmp_path / "out"
    assert quantize(floats, out, "--group-size=32", "--no-zero-point", "--skip=mlp") == 0
    assert "that have a tokenizer" in capsys.readouterr().out
    model, before = sprat.load(out), contents(out)
    assert "group_size=32, zero_point=False" in str(model.model.layers[0].self_attn.q_proj)
    assert "format=" not in str(model.model.layers[0].mlp) + str(model.lm_head)
    assert quantize(floats, out, "--format=fp8") == 1
    assert "give --overwrite" in capsys.readouterr().err and contents(out) == before
    assert quantize(floats, out, "--format=fp8", "--overwrite") == 0
    assert "format=fp8" in str(sprat.load(out)) and contents(out).keys() == before.keys()
    assert quantize(out, tmp_path / "again") == 1
    assert "quantized already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./nowhere", "out"], "no folder ./nowhere"),
        (["floats", "floats", "--overwrite"], "weights would be lost"),
        (["floats", "floats/config.json/out"], "is a file, not a folder"),
        (["floats", "out", "--format=fp8-2:4"], "not 2:4"),
        (["floats", "out", "--calibration=absent.txt"], "absent.txt"),
        (["floats", "out", "--calibration=floats/model.safetensors"], "not UTF-8 text"),
        (["floats", "out", f"--calibration={TESTS.parent}/LICENSE"], "has no tokenizer"),
        (["floats", "out", "--calibration=floats/config.json"], 'must have "text" or "messages"'),
        (["floats", "out", "--skip=lm_haed"], "'lm_haed', which is not in the model"),
        (["floats", ".", "--overwrite"], "weights would be lost"),
    ],
)
def test_a_refusal_leaves_nothing_behind(floats, arguments, words, monkeypatch, capsys):
    monkeypatch.chdir(floats.parent)
    before = contents(floats)
    assert quantize(*arguments) == 1
    assert words in capsys.readouterr().err
    assert list(floats.parent.iterdir()) == [floats] and contents(floats) == before


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (edit_tensors(lambda t: t.pop("model.norm.weight")), "lacks tensor model.norm.weight"),
        (edit_tensors(lambda t: t.pop("lm_head.weight")), "lacks tensor lm_head.weight"),
        (edit_tensors(lambda t: t.update(value=torch.ones(1))), "unexpected tensor value"),
        (cut("model.safetensors"), "model.safetensors is damaged"),
        (cut("generation_config.json"), "generation_config.json is not valid JSON"),
        (lambda folder: add(folder, {"tokenizer.json": "{"}), "tokenizer in .* cannot be loaded"),
    ],
)
def test_a_damaged_source_is_refused_by_name(edit, words, floats, tmp_path, capsys):
    edit(floats)
    assert quantize(floats, tmp_path / "out") == 1
    assert re.search(words, capsys.readouterr().err) and not (tmp_path / "out").exists()


def test_tensors_are_dropped_only_by_name(floats, tmp_path):
    edit_tensors(lambda tensors: tensors.update({"draft.fc.weight": torch.ones(1)}))(floats)
    assert quantize(floats, tmp_path / "out", "--drop=drafts") == 1
    assert quantize(floats, tmp_path / "out", "--drop=draft") == 0


OTHER_FILES = {
    "LICENSE": "Free\r\n",
    "preprocessor_config.json": "\ufeff{}",
    "1_Pooling/config.json": "{}",
    "modeling_tiny.py": "raise SystemExit",
    "chat_template.jinja": "{{ messages }}",
}


def test_other_files_come_with_a_model_and_leave_with_it(floats, tmp_path):
    plain, out = shutil.copytree(floats, tmp_path / "plain"), tmp_path / "parent" / "out"
    add(floats, OTHER_FILES | {"pytorch_model.bin": "the same weights", ".git/HEAD": "main"})
    assert quantize(floats, out) == 0
    before, source = contents(out), contents(floats)
    assert before.keys() == {*OTHER_FILES, *contents(plain)}
    assert all(before[name] == source[name] for name in (*OTHER_FILES, "generation_config.json"))

    add(out, {"notes.txt": "mine"})
    before = contents(out)
    copies = left_by_kills(lambda: quantize(plain, out, "--overwrite"), out, tmp_path / "kills")
    assert sorted(os.listdir(out)) == sorted([*contents(plain), "notes.txt"])
    assert len(copies) > 20 and all(contents(copy) in (before, contents(out)) for copy in copies)


def test_a_full_disk_is_told_in_a_line(floats, tmp_path, capsys):
    add(floats, {"merges.txt": "a b\n" * 100_000})
    with room_for(200_000):
        assert quantize(floats, tmp_path / "out") == 1
    assert "too large" in capsys.readouterr().err and os.listdir(tmp_path) == ["floats"]


def test_a_source_whose_files_are_links_into_out_is_safe(floats, tmp_path, capsys):
    before = contents(floats)
    links = shutil.copytree(floats, tmp_path / "links", copy_function=os.symlink)
    assert quantize(links, floats, "--overwrite") == 1
    assert "is a link into" in capsys.readouterr().err and contents(floats) == before


def test_eos_ids_survive_a_byte_order_mark(floats, tmp_path):
    add(floats, {"generation_config.json": '\ufeff{"eos_token_id": [2, 9]}'})
    assert quantize(floats, tmp_path / "out") == 0
    for load in (sprat.load, transformers.AutoModelForCausalLM.from_pretrained):
        assert load(tmp_path / "out").generation_config.eos_token_id == [2, 9]


@pytest.mark.filterwarnings("ignore:.*GraniteMoeParallelExperts")  # As transformers 5.9 has them.
@pytest.mark.parametrize(("task", "kind"), [("seq2seq", "t5"), ("causal", "granitemoe")])
def test_other_kinds_of_model_are_calibrated(task, kind, real_model_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
    model = tiny_model(task, kind, vocab_size=len(tokenizer), decoder_start_token_id=0)
    model.save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    add(tmp_path, {"text.txt": topics["assignment"]})
    options = ["--calibration", tmp_path / "text.txt", "--no-perplexity", "--format=w4a16-2:4"]
    assert quantize(tmp_path / "in", tmp_path / "out", *options) == 0
    assert "format=w4a16-2:4" in str(sprat.load(tmp_path / "out"))
