"""Checks that a cache holds what a loss needs, and names the remedy if it does not."""

from speccache import Dataset, Manifest, UsageError

_CAPTURE_POLICY = "capture with --fields topk --top-k K --topk-kind policy"
_ADD_HEAD = "Add the head with `speccache convert --model`"


def require_whole_distribution(dataset: Dataset) -> None:
    manifest = dataset.manifest
    if _has_whole_distribution(manifest):
        _require_field(dataset, "last_hidden", "last")
        return
    need = "DenseLoss needs the target's whole distribution, and this cache"
    if _has_final_state(manifest):
        raise UsageError(f"{need} lacks the target's head or final norm. {_ADD_HEAD}.")
    topk = manifest.field("topk_logprobs")
    held = f"has only the top {topk.shape[0]} tokens of each row" if topk else "has no last_hidden"
    other = "Use SparseTVD, or capture" if _topk_kind(manifest) == "policy" else "Capture"
    raise UsageError(
        f"{need} {held}. {other} again with `last` among --fields"
        + (", and without store_head=false." if manifest.head is None else ".")
    )


def require_policy(dataset: Dataset) -> tuple[float, int, float]:
    """Return the temperature, top-k and top-p of the cache's policy."""
    manifest = dataset.manifest
    topk = manifest.field("topk_logprobs")
    if topk is None or _topk_kind(manifest) != "policy":
        if topk is None:
            held = "has no top-k"
        elif _topk_kind(manifest) == "raw":
            held = "has raw top-k, which does not say where the rest of the mass lies"
        else:
            held = "does not say that its top-k is one"
        dense = 'use DenseLoss(dataset, "tvd")'
        if _has_whole_distribution(manifest):
            remedy = f"Either {dense}, or {_CAPTURE_POLICY}."
        elif _has_final_state(manifest):
            remedy = f"{_ADD_HEAD} and {dense}, or {_CAPTURE_POLICY}."
        else:
            remedy = f"Either {_CAPTURE_POLICY}, or capture with --fields last and {dense}."
        raise UsageError(
            f"Exact TVD needs a policy that sums to 1, and this cache {held}. {remedy}"
        )
    for name in ("topk_ids", "topk_logprobs"):
        _require_field(dataset, name, "topk")
    match topk.attributes.get("temperature"), topk.attributes.get("top_p"):
        case (int() | float() as temperature, int() | float() as top_p) if (
            temperature > 0 and 0 < top_p <= 1
        ):
            return temperature, topk.shape[0], top_p
    raise UsageError(
        "SparseTVD needs the policy's temperature (above 0) and top_p (above 0, up to 1), but "
        f"this cache records {topk.attributes}. To get them, {_CAPTURE_POLICY}, at a --temperature "
        "above 0. Of another tool's dump, state them with source_temperature= and source_top_p=, "
        "or with those flags of `speccache convert`."
    )


def _topk_kind(manifest: Manifest) -> object:
    topk = manifest.field("topk_logprobs")
    return topk.attributes.get("kind") if topk else None


def _has_final_state(manifest: Manifest) -> bool:
    return bool(manifest.field("last_hidden") or manifest.field("last_hidden_prenorm"))


def _has_whole_distribution(manifest: Manifest) -> bool:
    head = manifest.head
    return head is not None and bool(
        manifest.field("last_hidden") or (manifest.field("last_hidden_prenorm") and head.norm)
    )


def _require_field(dataset: Dataset, name: str, alias: str) -> None:
    if name not in dataset.fields:
        raise UsageError(f"This Dataset was opened without {name}. Add {alias!r} to its `fields`.")
