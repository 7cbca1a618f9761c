"""Selection of the masks in a user's directory that are ground truth, and their split into train and val."""

from collections import defaultdict
from dataclasses import replace

from hgr_lightning.config.settings import DataSettings
from hgr_lightning.data.catalog import Catalog, Sample
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.splits import hash_to_unit_interval
from hgr_lightning.data.validation import DatasetFingerprints
from hgr_lightning.errors import UserError, format_count

_NOTES = {
    "draft": "Treated as unlabeled: {} whose mask is an unedited model prediction (for example {}). "
    "If you checked them and they are right, pass data.unedited_drafts=train.",
    "accepted draft": "Used for training but never scored: {} whose mask is an unedited prediction (for example {}).",
    "empty": "Treated as unlabeled: {} whose mask has no foreground (for example {}). "
    "If they are negative examples, pass data.empty_masks=negative.",
}


def _classify_mask(
    sample: Sample, fingerprints: DatasetFingerprints, settings: DataSettings, history: RunHistory
) -> str:
    fingerprint = fingerprints[sample]
    # An empty mask equals any empty draft of its size, so its digest does not identify it.
    if fingerprint.is_prediction or (fingerprint.has_foreground and fingerprint.mask in history.draft_digests):
        return "accepted draft" if settings.unedited_drafts == "train" else "draft"
    return "annotation" if fingerprint.has_foreground or settings.empty_masks == "negative" else "empty"


def _split_by_hash(
    samples: list[Sample], val_fraction: float, history: RunHistory, *, needs_train: bool
) -> tuple[list[Sample], list[Sample]]:
    """Assign each image by a hash of its id alone, so that adding masks moves none."""
    splits: dict[str, list[Sample]] = {"train": [], "val": []}
    for sample in sorted(samples, key=lambda sample: hash_to_unit_interval("val", sample.id)):
        default = "val" if hash_to_unit_interval("val", sample.id) < val_fraction else "train"
        splits[history.pinned_splits.get(sample.id, default)].append(sample)
    # With few masks, the hash can leave a split empty. The image nearest to the threshold then moves, permanently.
    for target, source in (("val", splits["train"]), ("train", splits["val"][::-1])):
        movable = next((sample for sample in source if sample.id not in history.pinned_splits), None)
        if not splits[target] and movable and (len(source) > 1 if needs_train else target == "val"):
            splits = {name: [s for s in members if s != movable] for name, members in splits.items()}
            splits[target], history.pinned_splits[movable.id] = [movable], target
    return sorted(splits["train"]), sorted(splits["val"])


def select_annotations(
    catalog: Catalog, fingerprints: DatasetFingerprints, settings: DataSettings, history: RunHistory
) -> Catalog:
    """Demote the masks that nobody annotated, and hold out val if no list names it. New pins go into `history`."""
    kinds = {
        sample: _classify_mask(sample, fingerprints, settings, history) for sample in (*catalog.train, *catalog.val)
    }
    by_kind: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample, kind in kinds.items():
        by_kind[kind].append(sample)
    notes = [
        note.format(format_count(len(by_kind[kind]), "image"), by_kind[kind][0].id)
        for kind, note in _NOTES.items()
        if by_kind[kind]
    ]
    train, val = (
        [sample for sample in split if kinds[sample] == "annotation"] for split in (catalog.train, catalog.val)
    )
    accepted_drafts = [sample for sample in catalog.train if kinds[sample] == "accepted draft"]
    if not catalog.val:
        # A draft that trains now must not enter val when it is corrected later.
        history.pinned_splits = {sample.id: "train" for sample in accepted_drafts} | history.pinned_splits
        accepted_drafts = [sample for sample in accepted_drafts if history.pinned_splits[sample.id] == "train"]
        train, val = _split_by_hash(train, settings.val_fraction or 0, history, needs_train=not accepted_drafts)
        notes.append(f"There is no val_id.txt, so {len(val)} of the {len(train) + len(val)} masks are held out as val.")
    if not val:
        raise UserError(" ".join(["No annotated mask is left to score on.", *notes]))
    unlabeled = [sample._replace(mask=None) for sample in catalog.train if kinds[sample] in ("draft", "empty")]
    return replace(
        catalog,
        train=sorted([*train, *accepted_drafts]),
        val=val,
        # Images that val_id.txt lists stay out of training even without a usable mask.
        unscored=[sample for sample in catalog.val if kinds[sample] != "annotation"],
        extra=sorted([*catalog.extra, *unlabeled]),
        notes=[*catalog.notes, *notes],
    )
