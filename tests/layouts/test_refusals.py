"""What a layout cannot serve is said when the Loader is made, with a remedy."""

import re

import pytest

from speccache import Dataset, Loader, UsageError, collate_for
from speccache_peers.layouts import LAYOUTS
from tests.layouts.helpers import every_field, policy, prenorm, write_random
from tests.support.caches import hidden


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    fields = every_field(layers=(-1, 1, 4, 8, 11))
    return write_random(tmp_path_factory.mktemp("cache"), [9, 1, 14], fields)


def assert_refused(dataset, name, words, **options):
    with pytest.raises(UsageError, match=re.escape(words)):
        Loader(dataset, layout=name, layout_options=options)
    with pytest.raises(UsageError, match=re.escape(words)):
        collate_for(dataset, name, **options)


@pytest.mark.parametrize(
    ("name", "field", "flag"),
    [
        *(
            (name, "aux_hidden", "aux")
            for name in LAYOUTS
            if "sparse" not in name and "rl" not in name
        ),
        ("speculators", "last_hidden_prenorm", "prenorm"),
        ("deepspec", "last_hidden", "last"),
        ("modelopt-sparse", "topk_logprobs", "topk"),
        ("nemo-rl", "routed_experts", "routes"),
    ],
)
def test_a_lacking_field_is_named_with_its_flag(cache, tmp_path, name, field, flag):
    others = [f for f in every_field() if not f.name.startswith((field, flag))]
    dataset = Dataset(write_random(tmp_path, [4], others))
    assert_refused(dataset, name, field)
    assert_refused(dataset, name, f"captured with {flag} among its --fields")
    left_out = Dataset(cache, [f.name for f in others])
    assert_refused(left_out, name, f"Add {flag} to its `fields`")


@pytest.mark.parametrize(
    ("name", "layers", "words", "remedy"),
    [
        ("specforge-eagle3", None, "default is [1, 5, 8], of which this cache lacks 5", [1, 4, 8]),
        ("automodel-eagle3", [1, 4], "three of [-1, 1, 4, 8, 11]", [8, 1, 11]),
        ("automodel-eagle3", [-1, 1, 4], "no layer id for -1", [1, 4, 8]),
        ("automodel-dspark", [1, 11], "layers=[1, 'final']", [1, "final"]),
        ("deepspec", [1, 4, "final"], "layers=[1, 4]", [1, 4]),
        ("speculators", [1, "final"], "layers=[1]", [1]),
        ("specforge-dspark", [8, 1], "layers=[1, 8]", [1, 8]),
        ("modelopt", ["final", 4], "layers=[4, 'final']", [4, "final"]),
    ],
)
def test_layers_that_the_trainer_cannot_mean_are_refused(cache, name, layers, words, remedy):
    assert_refused(Dataset(cache, layers=layers), name, words)
    assert len(Loader(Dataset(cache, layers=remedy), layout=name)) == 1


def test_a_raw_top_k_is_no_policy(tmp_path):
    dataset = Dataset(write_random(tmp_path, [4], policy(kind="raw")))
    assert_refused(dataset, "modelopt-sparse", "--topk-kind policy")


def test_target_probs_need_the_head(tmp_path):
    dataset = Dataset(write_random(tmp_path, [4], hidden(layers=(1, 5, 8)), head=None))
    assert_refused(dataset, "automodel-eagle3", "needs the target's LM head")
    assert_refused(dataset, "automodel-eagle3", "`speccache convert` with --model")


def test_a_state_before_the_norm_needs_the_norm_and_no_new_capture(tmp_path):
    fields = hidden()[:1] + prenorm()
    bare = Dataset(write_random(tmp_path / "bare", [4], fields, head=None))
    assert_refused(bare, "deepspec", "`speccache convert` with --model")
    with_norm = Dataset(write_random(tmp_path / "norm", [4], fields), "aux")
    assert_refused(with_norm, "deepspec", "Add last to its `fields`")


@pytest.mark.parametrize("ids", [[], [1, 1], [-1], [50], [0.5], [[1]], [True], "12", 5])
def test_a_draft_vocabulary_is_distinct_target_ids(cache, ids):
    dataset = Dataset(cache, layers=[1, 4, 8])
    assert_refused(dataset, "automodel-eagle3", "distinct target ids", selected_token_ids=ids)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("DeepSpec", {}, "Choose among: automodel-dspark, automodel-eagle3, deepspec, "),
        (["deepspec"], {}, "There is no layout"),
        ("deepspec", {"pad_id": 0}, "has no option 'pad_id'. It has: none."),
        ("nemo-rl", {"pad": 0}, "has no option 'pad'. It has: pad_id."),
        ("nemo-rl", {"pad_id": -1}, "takes a token id as pad_id"),
        ("speculators", {"dtype": "bf16"}, "such as torch.bfloat16"),
    ],
)
def test_wrong_names_and_options(cache, name, options, words):
    assert_refused(Dataset(cache), name, words, **options)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layout": "deepspec", "max_tokens": 64}, "Give batch_size, and no max_tokens"),
        ({"layout": "speculators", "max_tokens": 64, "cp_size": 2}, "Leave out cp_size"),
        ({"layout": "speculators", "max_tokens": 10}, "cut samples with max_length=10"),
        ({"layout_options": {"pad_id": 0}}, "Give its name as `layout`"),
    ],
)
def test_settings_that_contradict_the_layout(cache, settings, words):
    with pytest.raises(UsageError, match=words):
        Loader(Dataset(cache), **settings)


def test_a_row_too_short_for_its_batch_size_is_warned_of(cache, recwarn):
    Loader(Dataset(cache), 2, max_length=23, layout="speculators")
    assert not recwarn
    with pytest.warns(UserWarning, match="cuts a batch at 22 tokens, and one may hold 23"):
        Loader(Dataset(cache), 2, max_length=22, layout="speculators")


def test_dflash_needs_two_adjacent_supervised_tokens(cache):
    dataset = Dataset(cache)
    sample = dataset[0]
    sample["loss_mask"][:] = False
    sample["loss_mask"][[1, 3, 4]] = True
    assert collate_for(dataset, "specforge-dflash", max_length=5)([sample])["loss_mask"].sum() == 3
    with pytest.raises(UsageError, match=r"none before max_length.*check_masks=False"):
        collate_for(dataset, "specforge-dflash", max_length=4)([sample])


def test_a_collate_function_takes_a_list_of_its_datasets_samples(cache):
    dataset = Dataset(cache)
    collate = collate_for(dataset, "deepspec")
    for wrong in ([], dataset[0]):
        with pytest.raises(UsageError, match="takes a list of one or more samples"):
            collate(wrong)
    with pytest.raises(UsageError, match="needs aux_hidden in each sample"):
        collate([Dataset(cache, "last")[0]])
