import socket

import pytest

from sprat.cli import measures
from sprat.cli.main import main
from support import run_python


def figures(output, label):
    (line,) = (line for line in output.splitlines() if line.startswith(label))
    return [float(word) for word in line.removeprefix(label).split()]


@pytest.mark.subprocess
def test_with_no_network_it_compares_random_weights(tmp_path):
    with socket.socket() as refusing:  # Bound but not listening.
        refusing.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        output = run_python("-m", "sprat", "demo", "--device=cpu", **hub).stdout
    assert "No network" in output and "\nperplexity" not in output
    assert figures(output, "size (MB)")[2] < 0.45
    assert min(figures(output, "tokens a second")) > 0
    assert "Kernel: cpu" in output


def test_the_real_model_loses_no_more_than_plain_rounding_does(real_model_folder, capsys):
    # float32 because torch's own bfloat16 is very slow on many CPUs.
    arguments = ["--model", str(real_model_folder), "--device", "cpu", "--dtype", "float32"]
    assert main(["demo", *arguments]) == 0
    output = capsys.readouterr().out
    original, _, ratio = figures(output, "perplexity")
    assert 11 < original < 13 and 1 < ratio <= 1.35
    assert "w4a16: The sky" in output and "Kernel: cpu" in output


def test_calibration_text_is_not_the_text_that_is_scored(real_model_folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
    texts = (measures.sample_windows(tokenizer), measures.calibration_windows(tokenizer))
    scored, seen = ({*map(tuple, ids.flatten().unfold(0, 32, 1).tolist())} for ids in texts)
    assert scored and not scored & seen


def test_a_model_that_was_asked_for_is_never_swapped_for_random_weights(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 1
    assert str(tmp_path) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "./nowhere"], "no folder ./nowhere"),
        (["--group-size", "7"], "must be one of"),
        (["--prune", "magnitude"], "w4a16 is dense"),
    ],
)
def test_bad_arguments_are_refused_before_loading(arguments, words, capsys):
    assert main(["demo", *arguments]) == 1
    output = capsys.readouterr()
    assert words in output.err and "Loading" not in output.out
