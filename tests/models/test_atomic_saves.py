"""A folder holds the old model or the new one, whole, at every instant."""

import errno
import itertools
import os
import shutil
import stat
import threading

import pytest
import torch
import transformers

import sprat
from interruptions import before_each_step, contents, failing_at, left_by_kills, room_for
from sprat.checkpoints import opening
from support import logits_of, tiny_llama

SAVERS = {
    "sprat.save": sprat.save,
    "save_pretrained": lambda model, folder, **how: model.save_pretrained(folder, **how),
}
WHOLE, SPLIT = {}, {"max_shard_size": "12KB"}


@pytest.fixture
def old():
    return sprat.quantize(tiny_llama(num_hidden_layers=1))


@pytest.fixture
def new():
    """Its config would fit the old model's tensors."""
    return sprat.quantize(tiny_llama(num_hidden_layers=1, rms_norm_eps=1e-3))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "parent" / "model"


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(("first", "second"), [(None, SPLIT), (WHOLE, SPLIT), (SPLIT, WHOLE)])
def test_a_kill_at_any_step_leaves_one_model(saver, first, second, old, new, folder, tmp_path):
    folder.parent.mkdir()
    if first is not None:
        sprat.save(old, folder, **first)
        (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    copies = left_by_kills(lambda: SAVERS[saver](new, folder, **second), folder, tmp_path)
    after, states = contents(folder), [contents(copy) for copy in copies]
    switch = states.index(after)
    assert switch > 5 and states == [before] * switch + [after] * (len(states) - switch)
    assert ("model.safetensors" in after) == (second is WHOLE) == (len(after) <= 4)
    for copy in copies[switch - 1 : switch + 1]:
        if contents(copy):
            model = new if contents(copy) == after else old
            assert torch.equal(logits_of(sprat.load(copy)), logits_of(model))
            assert torch.equal(logits_of(type(model).from_pretrained(copy)), logits_of(model))
    for copy in copies[::3]:  # The next save clears up.
        SAVERS[saver](new, copy, **second)
        assert contents(copy) == after and os.listdir(copy.parent) == [copy.name]
        assert sorted(os.listdir(copy)) == sorted(after)
        assert not any(path.is_symlink() for path in copy.iterdir())


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_an_error_at_any_step_leaves_one_model(error, old, new, folder, tmp_path):
    sprat.save(old, tmp_path / "old", **SPLIT)
    sprat.save(new, tmp_path / "new")
    before, after = contents(tmp_path / "old"), contents(tmp_path / "new")
    for step in itertools.count(1):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        with failing_at(step, error) as raised:
            try:
                sprat.save(new, folder)
                allowed = [after]
            except (OSError, KeyboardInterrupt):
                allowed = [before, after]
        assert contents(folder) in allowed
        if not raised:
            break
    assert step > 20


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("size", [0, 300, 5000])
def test_a_full_disk_is_an_os_error_and_changes_nothing(saver, size, old, new, folder):
    with pytest.raises(OSError, match="too large"), room_for(size):
        SAVERS[saver](new, folder)
    assert not os.listdir(folder.parent)
    sprat.save(old, folder)
    before = contents(folder)
    with pytest.raises(OSError, match="too large"), room_for(size):
        SAVERS[saver](new, folder)
    assert contents(folder) == before and sorted(os.listdir(folder)) == sorted(before)


def test_a_save_in_the_middle_of_a_load_is_never_mixed_in(old, new, folder, monkeypatch):
    open_tensors, saves = opening.open_tensors, []

    def open_after_a_save(paths):
        while saves:
            sprat.save(saves.pop(), folder)
        return open_tensors(paths)

    monkeypatch.setattr(opening, "open_tensors", open_after_a_save)
    sprat.save(old, folder)
    saves.append(new)
    assert torch.equal(logits_of(sprat.load(folder)), logits_of(new))
    saves.append(old)
    with pytest.raises(ValueError, match="changed while it was being read"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_two_saves_take_turns(old, new, folder):
    sprat.save(old, folder)
    rival = threading.Thread(target=sprat.save, args=(new, folder))

    def start_rival():
        if (folder / ".saving").exists() and rival.ident is None:
            rival.start()
            rival.join(timeout=1)
            assert rival.is_alive()

    with before_each_step(start_rival):
        sprat.save(old, folder, **SPLIT)
    rival.join()
    assert len(os.listdir(folder)) == 3
    assert torch.equal(logits_of(sprat.load(folder)), logits_of(new))


def test_private_files_stay_private(old, new, folder):
    sprat.save(old, folder)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    for path in folder.iterdir():
        path.chmod(0o600)
    sprat.save(new, folder, **SPLIT)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_files_that_links_lead_to_are_never_written(old, new, folder, tmp_path):
    sprat.save(old, tmp_path / "blobs")
    before = contents(tmp_path / "blobs")
    shutil.copytree(tmp_path / "blobs", folder, copy_function=os.symlink)
    sprat.save(new, folder)
    assert contents(tmp_path / "blobs") == before
    assert torch.equal(logits_of(sprat.load(folder)), logits_of(new))


def test_with_no_links_a_model_can_be_added_but_not_replaced(old, new, folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    folder.mkdir(parents=True)
    sprat.save(old, folder)
    with pytest.raises(OSError, match="name a new folder"):
        sprat.save(new, folder)
    assert torch.equal(logits_of(sprat.load(folder)), logits_of(old))


@pytest.mark.parametrize("saver", SAVERS)
def test_a_model_that_is_not_sprats_is_never_replaced(saver, new, folder):
    tiny_llama().save_pretrained(folder)
    before = contents(folder)
    with pytest.raises(FileExistsError, match="a model that is not sprat's"):
        SAVERS[saver](new, folder)
    assert contents(folder) == before
