"""Small caches of ours, and their exports made to look like a peer's own."""

import torch

import speccache
from speccache import Field
from speccache.foreign.record import RECORD
from tests.support import caches

MODEL = {"model_name": "toy/model"}
#: What each format needs to be written, and then to be read.
EXPORTING = {"automodel": MODEL | {"pad_id": 49}, "deepspec": MODEL}
LAYERS = {"source_layers": [0, 2]}
DECLARED = {
    "automodel": {"pad_id": 49},
    "deepspec": {},
    "specforge": LAYERS,
    "speculators": LAYERS,
    "modelopt": LAYERS,
}


def validate(folder, **declared):
    return speccache.validate(folder, meaning=False, **declared)


def states(dtype="bfloat16", layers=(0, 2), width=caches.WIDTH):
    prenorm = Field(name="last_hidden_prenorm", dtype=dtype, shape=(width,))
    return [*caches.hidden(dtype, layers, width), prenorm]


def topk(k, dtype, **attributes):
    ids, logprobs = caches.topk(k, dtype)
    return [ids, logprobs.model_copy(update={"attributes": attributes})]


def write_ours(folder, lengths=(5, 9, 3, 7), fields=None, seed=0, **options):
    """Write a cache in which every sample's last token is supervised."""
    prompts = caches.make_prompts(lengths, seed)
    for prompt in prompts:
        prompt.loss_mask[-1] = True
        prompt.input_ids[prompt.input_ids == 49] = 48
    caches.write_cache(folder, prompts, fields or states(), head=caches.make_head(), **options)
    return folder


def write_peers(tmp_path, name, lengths=(5, 9, 3, 7)):
    """Return a cache of ours, and its export without the record that no peer writes."""
    ours, theirs = write_ours(tmp_path / "ours", lengths), tmp_path / name
    speccache.convert(ours, theirs, to=name, **EXPORTING.get(name, {}))
    (theirs / RECORD).unlink()
    if name == "automodel":
        # Its head is served only for a family that is known.
        manifest = theirs / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"toy"', '"llama"'))
    return ours, theirs


def edit_torch_file(path, edit):
    members = torch.load(path, weights_only=True)
    edit(members)
    torch.save(members, path)


def assert_same(found, wanted, keys=None):
    assert len(found) == len(wanted)
    for one, other in zip(found, wanted, strict=True):
        assert [key for key in keys or one if not caches.same_bits(one[key], other[key])] == []


class Listener(speccache.Reporter):
    def __init__(self, on_progress=lambda stage, done: None):
        self.said = []
        self.note = self.warn = self.said.append
        self.progress = lambda stage, done, total, unit: on_progress(stage, done)

    def __contains__(self, words):
        return any(words in message for message in self.said)
