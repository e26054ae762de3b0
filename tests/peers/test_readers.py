"""The peers' own datasets and collators open our exports, and make the batches of our layouts."""

import numpy as np
import pytest
import torch

import speccache
from speccache import Dataset, Loader
from tests.layouts.helpers import differing
from tests.support.models import VOCABULARY, WIDTH, load_model

pytestmark = pytest.mark.peers
LAYERS, SIZE = [1, 3, 4], 4
#: One cuts some samples, and the other none.
LENGTHS = pytest.mark.parametrize("length", [40, 96])


@pytest.fixture
def export(cache, tmp_path):
    def run(to, source=cache, **options):
        speccache.convert(source, tmp_path / to, to=to, **options)
        return tmp_path / to

    return run


def ours(cache, layout, length, **options):
    lengths = Dataset(cache).lengths
    assert lengths.min() < 40 < lengths.max() < 96
    return Loader(Dataset(cache), SIZE, False, 0, length, layout, layout_options=options)


def theirs(samples, collate):
    return torch.utils.data.DataLoader(samples, SIZE, collate_fn=collate)


def assert_same(their_batches, our_batches):
    assert [differing(*pair) for pair in zip(their_batches, our_batches, strict=True)] == [[]] * 3


def assert_maps_the_most_frequent_tokens(cache, d2t, t2d):
    tokens = torch.cat([sample["input_ids"][sample["loss_mask"]] for sample in Dataset(cache)])
    counts = tokens.bincount(minlength=VOCABULARY)
    assert torch.equal(d2t + torch.arange(8), t2d.nonzero()[:, 0])
    assert counts[t2d].min() >= counts[~t2d].max()


def test_automodel_dspark(cache, export, model):
    from nemo_automodel.components.datasets.llm import dspark_cache
    from nemo_automodel.recipes.llm import train_dspark

    folder = str(export("automodel", seq_length=96))
    manifest, target = dspark_cache.read_manifest(folder), load_model(model)
    train_dspark._validate_cached_dspark_manifest(
        folder,
        manifest,
        target.config,
        LAYERS,
        target_model=str(model),
        target_model_type="qwen3",
        seq_length=96,
        compute_dtype=torch.bfloat16,
    )
    train_dspark.ensure_supervision_options_match(
        manifest,
        {"mask_reasoning_content": False, "mask_generation_prompt": False},
        cache_name="DSpark",
        cache_dir=folder,
        producer_name="speccache",
    )
    embedding, head = dspark_cache.read_target_weight_modules(folder)
    assert torch.equal(embedding.weight, target.get_input_embeddings().weight)
    assert torch.equal(head.weight, target.lm_head.weight)
    loader = dspark_cache.build_cached_dspark_dataloader(
        cache_dir=folder, batch_size=SIZE, shuffle=False
    )
    assert_same(loader, ours(cache, "automodel-dspark", 96))


@pytest.mark.parametrize("top_k", [None, 5])
def test_automodel_eagle3_equals_its_own_live_target(float32_cache, export, model, top_k):
    from nemo_automodel.components.datasets.llm import eagle3_cache
    from nemo_automodel.components.speculative.eagle.core import _compute_target_distribution
    from nemo_automodel.components.speculative.eagle.target import HFEagle3TargetModel
    from nemo_automodel.recipes.llm.train_eagle3 import _validate_cached_eagle3_manifest

    options = {"seq_length": 96, "draft_vocab_size": 128, "top_k": top_k}
    folder = str(export("automodel-eagle3", float32_cache, **options))
    manifest, target = eagle3_cache.read_manifest(folder), load_model(model, torch.float32)
    _validate_cached_eagle3_manifest(
        folder, manifest, target.config, mask_reasoning_content=False, mask_generation_prompt=False
    )
    assert torch.equal(
        eagle3_cache.read_target_embeddings(folder), target.model.embed_tokens.weight
    )
    selected = torch.tensor(manifest["selected_token_ids"])
    for exported, laid_out, plain in zip(
        eagle3_cache.build_cached_eagle3_dataloader(
            cache_dir=folder, batch_size=SIZE, shuffle=False
        ),
        ours(float32_cache, "automodel-eagle3", 96, selected_token_ids=selected),
        Loader(Dataset(float32_cache, fields=()), SIZE, False),
        strict=True,
    ):
        padded = {
            k: torch.nn.functional.pad(v.long(), (0, 96 - v.shape[1])) for k, v in plain.items()
        }
        live = HFEagle3TargetModel(target, aux_layer_ids=LAYERS).generate_batch(**padded)
        probs, counted = _compute_target_distribution(
            live.logits, selected, torch.isin(torch.arange(VOCABULARY), selected), live.loss_mask
        )
        real, scored = live.attention_mask.bool(), live.loss_mask.bool()
        assert 0 < counted.sum() < scored.sum()
        for batch, k in ((laid_out, 128), (exported, top_k or 128)):
            for key in ("input_ids", "attention_mask", "loss_mask"):
                assert torch.equal(batch[key], getattr(live, key)), key
            assert torch.equal(batch["position_mask"], counted)
            best = probs * (probs >= probs.topk(k).values[..., -1:])
            for got, expected in (
                (batch["aux_hidden_states"][real], live.aux_hidden_states[real]),
                (batch["target_probs"][scored], (best / best.sum(-1, keepdim=True))[scored]),
            ):
                torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@LENGTHS
@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark"])
def test_specforge(cache, export, name, length):
    from specforge.algorithms.builtin import builtin_algorithm_registry
    from specforge.runtime.data_plane import FeatureDataLoader, LocalFeatureStore

    provider = builtin_algorithm_registry().resolve(name).providers.offline_for("text")
    folder = str(export(f"specforge-{name}"))
    references = provider.build_reader(folder, run_id="test", ttt_length=2, max_len=length).read()
    # It sorts data_10 before data_2.
    references.sort(key=lambda found: (len(found.feature_store_uri), found.feature_store_uri))
    loader = FeatureDataLoader(
        LocalFeatureStore("test"),
        refs=references,
        batch_size=SIZE,
        collate_fn=provider.build_collator(),
        per_sample_transform=provider.build_normalizer(length),
        strategy=name,
    )
    assert_same((batch.tensors for batch in loader), ours(cache, f"specforge-{name}", length))


def test_specforges_vocabulary(cache, export):
    folder = export("specforge-eagle3", draft_vocab_size=8)
    maps = torch.load(folder / "vocab_mapping/vocab_mapping.pt", weights_only=True)
    assert_maps_the_most_frequent_tokens(cache, **maps)


@pytest.mark.filterwarnings("ignore:The layout speculators")
@pytest.mark.parametrize("length", [40, 96, 400])
@pytest.mark.parametrize("layout", ["speculators", "speculators-eagle3"])
def test_speculators(cache, export, layout, length):
    from speculators.models.eagle3.data import shift_batch
    from speculators.train.data import ArrowDataset, CollateFn

    samples = ArrowDataset(length, export("speculators"), on_missing="raise")
    assert samples.approx_lengths == Dataset(cache).lengths.tolist()
    collate = CollateFn(length, WIDTH, preprocess=shift_batch if "eagle3" in layout else None)
    assert_same(theirs(samples, collate), ours(cache, layout, length))


def test_speculators_vocabulary(cache, export):
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

    folder = export("speculators", draft_vocab_size=8)
    counts = torch.load(folder / "token_freq.pt", weights_only=True)
    rebuilt = build_vocab_mappings_from_distribution(counts, 8, VOCABULARY)
    stored = [torch.from_numpy(np.load(folder / f"{name}-8.npy")) for name in ("d2t", "t2d")]
    for maps in (rebuilt, stored):
        assert_maps_the_most_frequent_tokens(cache, *maps)


@LENGTHS
@pytest.mark.parametrize("answer_only_loss", [True, False])
@pytest.mark.parametrize(
    ("to", "fields"), [("modelopt", "aux,last"), ("modelopt-vllm", "aux,prenorm")]
)
def test_modelopt(cache, export, to, fields, answer_only_loss, length):
    from modelopt.torch.speculative.eagle import utils

    dataset = Dataset(cache, fields)
    files = {torch.load(file)["conversation_id"]: file for file in export(to).rglob("*.pt")}
    samples = utils.OfflineSupervisedDataset([files.pop(i) for i in dataset.ids], answer_only_loss)
    assert not files
    options = {"answer_only_loss": answer_only_loss}
    loader = Loader(dataset, SIZE, False, 0, length, "modelopt", layout_options=options)
    assert_same(theirs(samples, utils.EagleOfflineDataCollator(length)), loader)


@LENGTHS
def test_modelopt_sparse(cache, export, length):
    from modelopt.torch.speculative.external import sparse_data

    files = sparse_data.discover_shards(export("modelopt-sparse"))
    samples = sparse_data.SparsePolicyDataset(files, max_length=length)
    collate = sparse_data.SparsePolicyCollator(length)
    assert_same(theirs(samples, collate), ours(cache, "modelopt-sparse", length))
