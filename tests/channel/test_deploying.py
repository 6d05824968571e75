"""The installed CPU variant, as a cluster would use it: through a module, and read-only."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

LMOD = Path(sys.prefix, "lmod", "lmod", "init", "bash")


@pytest.fixture(scope="module")
def prefix(channel, tmp_path_factory):
    channel.need("cpu")
    folder = tmp_path_factory.mktemp("software") / "sprat"
    channels = ["--override-channels", f"--channel={channel.folder}", "--channel=conda-forge"]
    command = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder, *channels, "sprat"]
    subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_CUDA": ""}, check=True)
    return folder


def clean_shell(script, home, *wrapper):
    """Its PATH has no Python and no compiler."""
    environment = {"HOME": str(home), "PATH": "/nowhere"}
    command = [*wrapper, "/bin/bash", "--norc", "-e", "-c", script]
    result = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def with_module(prefix, folder, language, commands, *options):
    """The output, and the environment before loading, while loaded, and after unloading."""
    file = folder / "modules" / "sprat" / ("1.lua" if language == "lua" else "1")
    file.parent.mkdir(parents=True)
    command = [prefix / "bin" / "sprat", "modulefile", "--language", language, *options]
    file.write_bytes(subprocess.check_output(command, env={}))
    script = f"""
        export PATH=/usr/bin:/bin
        source {LMOD}
        module use {folder / "modules"}
        env -0 > before; module load sprat; env -0 > loaded
        {commands}
        module unload sprat; env -0 > after
    """
    output = clean_shell(script, folder)
    states = ((folder / name).read_text().split("\0") for name in ("before", "loaded", "after"))
    lmods_own = ("_ModuleTable", "__LMOD")
    return output, *(
        dict(v.split("=", 1) for v in state if v and not v.startswith(lmods_own))
        for state in states
    )


@pytest.mark.parametrize("language", ["lua", "tcl"])
def test_lmod_loads_it_the_selftest_passes_and_unloading_restores(prefix, tmp_path, language):
    output, before, loaded, after = with_module(prefix, tmp_path, language, "sprat selftest")
    assert "Passed" in output and loaded["PATH"] == f"{prefix}/bin:{before['PATH']}"
    assert after == before


@pytest.mark.parametrize("language", ["lua", "tcl"])
def test_an_awkward_path_arrives_whole_and_runs_nothing(prefix, tmp_path, language):
    for_lua_alone = '"\\é' if language == "lua" else ""
    link = tmp_path / f"a b'{for_lua_alone}$(touch x)`touch y`[exec touch z]{{;]]"
    link.symlink_to(prefix)
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "site-torch.lua").write_text('setenv("SITE_TORCH", "1")')
    options = ("--prefix", link, "--depends-on", "site-torch")
    output, before, loaded, after = with_module(
        prefix, tmp_path, language, "type -p sprat", *options
    )
    assert output == f"{link}/bin/sprat\n" and loaded["SPRAT_ROOT"] == str(link)
    assert loaded["SITE_TORCH"] == "1" and after == before
    assert not {"x", "y", "z"} & set(os.listdir(tmp_path))


@pytest.mark.parametrize("language", ["lua", "tcl"])
def test_one_module_serves_both_kinds_of_processor(prefix, tmp_path, language):
    (other := tmp_path / "other" / "bin").mkdir(parents=True)
    (other / "sprat").touch()
    header = bytearray((prefix / "bin" / "python").read_bytes()[:64])
    header[18] ^= 62 ^ 183  # The numbers of x86_64 and aarch64.
    (other / "python").write_bytes(header)
    options = ("--prefix", other.parent, prefix)
    _, before, loaded, after = with_module(prefix, tmp_path, language, "", *options)
    assert loaded["SPRAT_ROOT"] == str(prefix) and after == before
    assert str(other.parent) in next((tmp_path / "modules" / "sprat").iterdir()).read_text()


USE = """
import sys, torch, transformers, sprat
sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
sprat.save(sprat.quantize(model), sys.argv[1])
assert sprat.load(sys.argv[1])(torch.arange(8)[None]).logits.isfinite().all()
"""


def test_it_runs_read_only_and_offline_and_leaves_the_home_folder_empty(prefix, tmp_path):
    isolated = ["/usr/bin/unshare", "--map-root-user", "--mount", "--net"]
    if not Path(isolated[0]).exists() or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs user namespaces")
    (tmp_path / "home").mkdir()
    script = f"""
        /bin/mount --bind -o ro {prefix} {prefix}
        if (: > {prefix}/written) 2> /dev/null; then exit 1; fi
        export PATH={prefix}/bin SPRAT_STRICT=1
        python -c {shlex.quote(USE)} {tmp_path / "saved"} >&2
        sprat selftest >&2
        sprat doctor --json --arch sm_90
    """
    facts = json.loads(clean_shell(script, tmp_path / "home", *isolated))
    assert not list((tmp_path / "home").iterdir())
    remedy = facts["problems"][-1]["remedy"]
    assert f"conda install -p {prefix} " in remedy and remedy.endswith(" libsprat-sm90a")
