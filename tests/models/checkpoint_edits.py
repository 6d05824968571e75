"""Changes to a saved checkpoint. Each function returns one, which takes the folder."""

import json

import safetensors.torch


def edit_json(file, change):
    def edit(folder):
        document = json.loads((folder / file).read_text())
        change(document)
        (folder / file).write_text(json.dumps(document))

    return edit


def edit_config(change):
    return edit_json("config.json", change)


def set_config(**changes):
    return edit_config(lambda config: config.update(changes))


def set_quantization(**changes):
    """Files beside the config that repeat its settings are removed."""

    def edit(folder):
        for repeat in folder.glob("quant*.json"):
            repeat.unlink()
        edit_config(lambda config: config["quantization_config"].update(changes))(folder)

    return edit


def edit_tensors(change):
    def edit(folder):
        tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])
