"""Under a large row error, sound caches raise no alarm, and faults are still named."""

import warnings

import pytest
import torch

import speccache
from tests.meaning.helpers import ALL_FIELDS, NO_TOPK, causes, rewrite, shift, without
from tests.support.commands import run, run_json
from tests.support.models import save_model

COARSE = "compact:aux=30%,last=5%"
UNSUPERVISED = "compact:aux=30%,last=2%,unsupervised=40%"
PLAIN = NO_TOPK | without("last_hidden_prenorm")
HIDDEN = ("aux_hidden", "last_hidden", "last_hidden_prenorm")


def row_errors(first, second, name):
    """By row and layer, as torch computes them."""
    given, decoded = (
        torch.cat([sample[name] for sample in speccache.Dataset(cache)]).float()
        for cache in (first, second)
    )
    return (decoded - given).norm(dim=-1) / given.norm(dim=-1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers change the state as little as a deep model's do."""

    def damp(model):
        model.model.embed_tokens.weight.normal_(generator=torch.Generator().manual_seed(0))
        state = {}

        def scale(layer, arguments, keywords, output):
            given = arguments[0]
            change = ((output - given).norm(dim=-1) / given.norm(dim=-1)).median()
            state[layer] = 0.22 / change
            return given + (output - given) * state[layer]

        layers = model.model.layers
        hooks = [layer.register_forward_hook(scale, with_kwargs=True) for layer in layers]
        model(torch.arange(3, 67)[None])
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.self_attn.o_proj.weight *= state[layer]
            layer.mlp.down_proj.weight *= state[layer]

    folder = tmp_path_factory.mktemp("model")
    return save_model(folder, num_hidden_layers=8, hidden_size=128, dtype=torch.float32, edit=damp)


@pytest.fixture(scope="module")
def exact(tmp_path_factory, model, rows):
    out = tmp_path_factory.mktemp("exact")
    speccache.capture(
        model=model, data=rows, out=out, fields=ALL_FIELDS, layers="1,4,5", topk_rows="all"
    )
    return out


@pytest.fixture(scope="module")
def coarse(tmp_path_factory, exact):
    out = tmp_path_factory.mktemp("coarse")
    speccache.convert(exact, out, codec=COARSE)
    return out


@pytest.fixture
def named(exact, model, tmp_path):
    def plant(*edit, **changes):
        folder = rewrite(exact, tmp_path / "planted", *edit, codec=COARSE, **changes)
        return causes(folder, meaning=False, teacher=model)

    return plant


@pytest.mark.parametrize("codec", [COARSE, UNSUPERVISED])
def test_a_sound_cache_and_its_raw_copy_raise_no_alarm(exact, model, tmp_path, codec):
    small, copy = tmp_path / "small", tmp_path / "copy"
    speccache.convert(exact, small, codec=codec)
    assert row_errors(exact, small, "aux_hidden").mean() > 0.2
    assert (row_errors(exact, small, "last_hidden").max() > 0.2) == (codec == UNSUPERVISED)
    speccache.convert(small, copy, codec="raw")
    assert speccache.inspect(copy)["identity"]["earlier_codecs"] == [codec]
    for cache in (small, copy):
        found = speccache.validate(cache, teacher=model)
        assert (found.problems, found.judgements[-1].verdict) == ([], "passed")


@pytest.mark.parametrize(
    ("called", "expected"),
    [((2, 4, 5), ["slot 0 is layer 1, not 2"]), ((1, 3, 5), ["slot 1 is layer 4, not 3"])],
)
def test_a_neighbouring_layer_that_differs_by_less_than_the_error(named, exact, called, expected):
    states = speccache.Dataset(exact)[0]["aux_hidden"]
    assert ((states[:, 2] - states[:, 1]).norm(dim=-1) / states[:, 2].norm(dim=-1)).median() < 0.3
    assert named(fields={"aux_hidden": {"layers": called}}) == expected


def test_layers_that_the_error_hides_are_said_to_be_unchecked(exact, coarse, model, tmp_path):
    speccache.convert(exact, tmp_path, codec="compact:aux=100%")
    for cache, count in ((coarse, 0), (tmp_path, 1)):
        found = speccache.validate(cache, meaning=False, teacher=model)
        undecided = [j.detail for j in found.judgements if j.verdict == "could not be judged"]
        assert found.valid and len(undecided) == count
    assert "aux_hidden.4" in undecided[0] and "last_hidden" not in undecided[0]


@pytest.mark.parametrize("by", [1, -2])
def test_shifted_rows(named, by):
    (cause,) = named(shift(by, "aux_hidden"))
    assert cause.endswith(
        f"in aux_hidden.1, aux_hidden.4, aux_hidden.5: row t holds what belongs in row t{by:+d}"
    )


@pytest.mark.parametrize("codec", [COARSE, UNSUPERVISED])
def test_either_side_of_the_norm(exact, model, tmp_path, codec):
    def before(sample):
        sample["last_hidden"] = sample["last_hidden_prenorm"]

    def after(sample):
        sample["last_hidden_prenorm"] = sample["last_hidden"]

    rewrite(exact, tmp_path / "before", before, fields=PLAIN, codec=codec)
    alone, taught = causes(tmp_path / "before", teacher=model)
    assert alone.startswith(f"{taught}, or") and taught == "the final state is from before the norm"
    rewrite(exact, tmp_path / "after", after, codec=codec)
    alone, taught = causes(tmp_path / "after", teacher=model)
    assert alone.startswith(taught) and taught == "last_hidden_prenorm is from after the norm"


@pytest.mark.parametrize("codec", [COARSE, UNSUPERVISED])
def test_the_final_state_keeps_its_own_tolerance_in_a_copy(exact, model, tmp_path, codec):
    rewrite(exact, tmp_path / "off", lambda s: s["last_hidden"].mul_(1.2), codec=codec)
    speccache.convert(tmp_path / "off", tmp_path / "copy", codec="raw")
    for cache in ("off", "copy"):
        (cause,) = causes(tmp_path / cache, meaning=False, teacher=model)
        assert cause.startswith("last_hidden is up to ")


def test_inspect_and_diff_give_each_fields_error_and_size(exact, coarse, tmp_path):
    report = run_json("inspect", coarse)
    fields = {field["name"]: field for field in report["fields"]}
    notes, shown = speccache.diff(exact, coarse).notes, run("inspect", coarse).stdout
    for name in HIDDEN:
        error, size = fields[name]["row_error"], fields[name]["stored_bytes_per_token"]
        assert error == pytest.approx(
            float(row_errors(exact, coarse, name).mean(0).max()), rel=1e-3
        )
        words = f"stored in {size:,.0f} (", f"row error {error:.2%}"
        (note,) = (note for note in notes if note.startswith(f"{name}: "))
        assert all(word in text for word in words for text in (note, shown))

    # The first columns are encoded alike in a cache that has no others.
    sizes = [
        speccache.convert(exact, tmp_path / name, codec=COARSE, fields=name)["shard_bytes"]
        for name in ("aux", "aux,last")
    ]
    stored = fields["last_hidden"]["stored_bytes_per_token"] * report["tokens"]
    assert stored == pytest.approx(sizes[1] - sizes[0], rel=0.05)


def test_a_dry_run_gives_each_fields_error_and_size(exact, model, rows, tmp_path):
    capture = ("capture", "--model", model, "--data", rows, "--layers", "1,4,5", "--out")
    for command in (capture, ("convert", exact)):
        words = (*command, tmp_path / "new", "--codec", COARSE, "--dry-run")
        aux, last = run_json(*words)["fields"][2:4]
        assert (aux["planned_row_error"], last["planned_row_error"]) == (0.3, 0.05)
        assert 0 < aux["estimated_bytes_per_token"] / 3 < last["estimated_bytes_per_token"] < 128
        assert "row error 30%" in run(*words).stdout


def test_a_layout_warns_of_a_coarse_final_state_but_not_of_coarse_inputs(exact, coarse, tmp_path):
    with warnings.catch_warnings(action="error"):
        speccache.collate_for(speccache.Dataset(coarse), "deepspec")
    speccache.convert(exact, tmp_path / "small", codec="compact:10%")
    speccache.convert(tmp_path / "small", tmp_path / "copy", codec="raw")
    for cache in ("small", "copy"):
        with pytest.warns(UserWarning, match=r"last_hidden of .* row error of \d+% from compact"):
            speccache.collate_for(speccache.Dataset(tmp_path / cache), "deepspec")
    both = [speccache.Dataset(exact), speccache.Dataset(tmp_path / "small")]
    for layout in ("deepspec", None):
        with pytest.warns(UserWarning, match="last_hidden of .*small.* row error of 10%"):
            speccache.Loader(both, 2, layout=layout)
    with warnings.catch_warnings(action="error"):
        speccache.Loader([dataset.select("aux") for dataset in both], 2)


def test_whatever_reads_the_coarse_unsupervised_rows_warns(exact, coarse, tmp_path):
    small = tmp_path / "small"
    speccache.convert(exact, small, codec=UNSUPERVISED, fields="aux,last")
    with warnings.catch_warnings(action="error"):
        speccache.collate_for(speccache.Dataset(small), "modelopt")
        speccache.collate_for(speccache.Dataset(coarse), "modelopt", answer_only_loss=False)
    with pytest.warns(UserWarning, match="supervises every token"):
        speccache.collate_for(speccache.Dataset(small), "modelopt", answer_only_loss=False)
    both = [speccache.Dataset(exact, fields="aux,last"), speccache.Dataset(small)]
    with pytest.warns(UserWarning, match="supervises every token, but the codec of .*small"):
        speccache.Loader(both, 2, layout="modelopt", layout_options={"answer_only_loss": False})
    assert "over all rows, and about 40% in unsupervised rows" in run("inspect", small).stdout
    for flags, count in (
        (("--top-k", 4), 0),
        (("--top-k", 4, "--topk-rows", "all"), 1),
        (("--to", "modelopt"), 1),
    ):
        found = run_json("convert", small, tmp_path / "new", "--dry-run", *flags)["warnings"]
        assert sum("unsupervised tokens are" in warning for warning in found) == count


def test_an_export_warns_of_top_k_from_lossy_states(exact, tmp_path):
    for name, codec in (("exact", "raw"), ("lossy", COARSE)):
        states, policy = tmp_path / name, tmp_path / f"{name}-topk"
        run("convert", exact, states, "--codec", codec, "--fields", "last")
        run("convert", states, policy, "--top-k", 4, "--topk-rows", "all", "--fields", "topk")
        report = run_json("convert", policy, tmp_path / "new", "--to", "distillkit", "--dry-run")
        assert any("from lossy" in warning for warning in report["warnings"]) == (name == "lossy")


def test_diff_leaves_the_coarse_unsupervised_rows_out_of_the_tvd(exact, tmp_path):
    speccache.convert(exact, tmp_path, codec=UNSUPERVISED)
    given, distances = speccache.Dataset(exact), []
    for pair in zip(given, speccache.Dataset(tmp_path), strict=True):
        p, q = (given.logits(sample["last_hidden"][:-1]).softmax(-1) for sample in pair)
        distances += ((p - q).abs().sum(-1) / 2)[pair[0]["loss_mask"][1:]].tolist()
    found = speccache.diff(exact, tmp_path).predictions
    assert found.rows == len(distances)
    assert found.mean_tvd == pytest.approx(sum(distances) / len(distances), rel=1e-3)


def test_logits_warn_of_a_coarse_state_from_before_the_norm(exact, coarse, tmp_path):
    speccache.convert(exact, tmp_path, codec="compact:10%", fields="prenorm")
    fine, derived = speccache.Dataset(coarse), speccache.Dataset(tmp_path)
    with warnings.catch_warnings(action="error"):
        fine.logits(fine[0]["last_hidden"])
    with pytest.warns(UserWarning, match="last_hidden_prenorm of .* so logits made from it"):
        derived.logits(derived[0]["last_hidden"])
