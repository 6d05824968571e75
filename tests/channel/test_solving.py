"""What solvers make of the built channel. conda and mamba use libsolv, and pixi uses resolvo."""

import collections
import hashlib
import json
import os
import re
import subprocess

import pytest
from conda_package_streaming.package_streaming import stream_conda_info

VARIANTS = ["cpu", "cuda129", "cuda130", "rocm"]


def with_libsolv(folder, channels, specs, driver):
    command = ["micromamba", "create", "--dry-run", "--yes", "--json", "--override-channels"]
    command += ["--prefix", folder / "prefix", *(f"--channel={name}" for name in channels), *specs]
    environment = os.environ | {"CONDA_OVERRIDE_CUDA": driver}
    answer = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
    if not answer["success"]:
        assert answer["solver_problems"]
        return None
    return [package["fn"] for package in answer["actions"]["LINK"]]


def with_resolvo(folder, channels, specs, driver):
    lines = ["[workspace]", f"channels = {list(map(str, channels))}", 'platforms = ["linux-64"]']
    lines += [
        "[system-requirements]",
        'libc = "2.28"',
        f'cuda = "{driver}"' * bool(driver),
        "[dependencies]",
    ]
    for spec in specs:
        name, version, build = [*spec.split("="), "*", "*"][:3]
        lines.append(f'{name} = {{ version = "{version}", build = "{build}" }}')
    (folder / "pixi.toml").write_text("\n".join(lines))
    (folder / "pixi.lock").unlink(missing_ok=True)
    pixi = os.environ.get("PIXI_EXE", "pixi")
    result = subprocess.run(
        [pixi, "lock", "--manifest-path", folder], capture_output=True, text=True
    )
    if result.returncode:
        assert "Cannot solve" in result.stderr
        return None
    return re.findall(r"^- conda: .*/(.*)$", (folder / "pixi.lock").read_text(), re.MULTILINE)


@pytest.fixture(params=[with_libsolv, with_resolvo], ids=["libsolv", "resolvo"])
def solve(request, channel, tmp_path):
    """The variant of each package, by name, or None if the solver refuses."""

    def run(*specs, driver="", folder=channel.folder):
        files = request.param(tmp_path, [folder, "conda-forge"], specs, driver)
        parts = (file.rsplit("-", 2) for file in files or [])
        return files and {name: build.partition("_")[0] for name, _, build in parts}

    return run


def with_records_edited(channel, folder, edit):
    """A channel to solve against, whose records by file name have been through `edit`."""
    for subdir in ("linux-64", "noarch"):
        index = json.loads((channel.folder / subdir / "repodata.json").read_text())
        index["packages.conda"] = edit(index["packages.conda"])
        (folder / subdir).mkdir(parents=True)
        (folder / subdir / "repodata.json").write_text(json.dumps(index))
    return folder


def test_without_a_driver_the_choice_is_the_cpu(channel, solve):
    channel.need("cpu")
    found = solve("sprat")
    assert (found["libsprat"], found["pytorch"]) == ("cpu", "cpu")


@pytest.mark.parametrize(
    ("driver", "choices"),
    [("12.9", ["cuda129"]), ("13.0", ["cuda129", "cuda130"]), ("11.8", ["cpu"])],
)
def test_with_a_driver_the_choice_is_a_cuda_that_it_runs(channel, solve, driver, choices):
    """13.0 gets cuda129 from a mirror that has no pytorch for 13.0."""
    channel.need(*VARIANTS)
    found = solve("sprat", driver=driver)
    assert found["libsprat"] in choices and found["pytorch"] == found["libsprat"]
    assert solve("libsprat", driver=driver)["libsprat"] == choices[-1]


@pytest.mark.parametrize(("driver", "choice"), [("", "cpu"), ("12.9", "cuda129")])
def test_the_variant_built_last_gains_nothing(channel, solve, tmp_path, driver, choice):
    channel.need("cpu", choice, "rocm")

    def make_the_others_newer(records):
        for record in records.values():
            record["timestamp"] -= 10**10 * record["build"].startswith(choice)
        return records

    folder = with_records_edited(channel, tmp_path / "reordered", make_the_others_newer)
    for name in ("sprat", "libsprat"):
        assert solve(name, driver=driver, folder=folder)["libsprat"] == choice


@pytest.mark.parametrize("specs", [["sprat=*=rocm*"], ["sprat", "libsprat=*=rocm*"]])
def test_rocm_comes_when_asked_for_and_brings_no_torch(channel, solve, specs):
    channel.need("cpu", "rocm")
    found = solve(*specs)
    assert found["libsprat"] == "rocm" and not {"pytorch", "libtorch", "hip-runtime-amd"} & set(
        found
    )


def test_sprat_cuda_brings_everything(channel, solve):
    channel.need("cuda129")
    found = solve("sprat-cuda", driver="12.9")
    names = ["sprat", "libsprat", "libsprat-sm90a", "libsprat-sm100a", "libsprat-sm120a", "pytorch"]
    assert {found[name] for name in names} == {"cuda129"}


@pytest.mark.parametrize(
    "specs",
    [
        ["libsprat=*=cpu*", "libsprat-sm90a"],
        ["libsprat=*=rocm*", "libsprat-sm100a"],
        ["libsprat=*=cuda130*", "libsprat-sm120a=*=cuda129*"],
        ["libsprat=*=cuda129*", "libsprat-sm90a=*=cuda130*"],
        ["libsprat-sm90a=*=cuda129*", "libsprat-sm100a=*=cuda130*"],
        ["libsprat=*=cuda130*", "cuda-version=12.9"],
        ["libsprat=*=cuda*", "libtorch=*=cpu*"],
        ["sprat=*=cpu*", "libsprat=*=cuda*"],
    ],
    ids=" with ".join,
)
def test_wrong_mixes_are_refused(channel, solve, specs):
    channel.need(*VARIANTS)
    assert all(solve(spec, driver="13.0") for spec in specs)
    assert solve(*specs, driver="13.0") is None


@pytest.mark.parametrize(("variant", "other"), [("cpu", "sprat"), ("cuda129", "libsprat-sm90a")])
def test_mixed_versions_are_refused(channel, solve, tmp_path, variant, other):
    channel.need(variant)
    version = next(iter(channel.records.values()))["version"]

    def add_a_later_version(records):
        later = re.sub(rf"(?<![\d.]){re.escape(version)}", "99.0", json.dumps(records))
        return records | json.loads(later)

    folder = with_records_edited(channel, tmp_path / "both", add_a_later_version)
    settings = {"driver": "12.9", "folder": folder}
    core = f"libsprat=99.0={variant}*"
    assert solve(core, f"{other}=99.0", **settings)
    assert solve(core, f"{other}={version}", **settings) is None


def test_no_file_belongs_to_two_packages(channel):
    channel.need("cpu")
    owners = collections.defaultdict(set)
    for path, record in channel.records.items():
        for archive, member in stream_conda_info(path):
            if member.name == "info/paths.json":
                for entry in json.load(archive.extractfile(member))["paths"]:
                    owners[entry["_path"]].add(record["name"])
    assert owners["lib/sprat/libsprat_cpu.so"] == {"libsprat"}
    assert not {file: names for file, names in owners.items() if len(names) > 1}


def test_each_library_comes_with_the_licences_of_the_code_in_it(channel):
    channel.need("cpu")
    for path, record in channel.records.items():
        if record["name"].startswith("libsprat"):
            texts = "".join(
                archive.extractfile(member).read().decode()
                for archive, member in stream_conda_info(path)
                if member.isfile() and member.name.startswith("info/licenses/")
            )
            has_cuda = record["build"].startswith("cuda")
            assert ("PyTorch" in texts) == (record["name"] == "libsprat"), path
            assert ("CUDA Toolkit" in texts) == ("NVIDIA" in record["license"]) == has_cuda, path
            assert "CuTeDSL" in texts or record["name"] != "libsprat-sm100a", path


def test_the_packages_of_a_build_share_its_number(channel):
    channel.need("cpu")
    for file, record in channel.records.items():
        assert record["build"].endswith(f"_{record['build_number']}"), file


def test_the_index_has_the_hashes_of_packages_that_were_built_again(channel):
    channel.need("cpu")
    for path, record in channel.records.items():
        assert hashlib.sha256(path.read_bytes()).hexdigest() == record["sha256"], path
