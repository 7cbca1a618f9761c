"""The results of a stage, a phase and a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hgr_lightning.data.catalog import MaskReader, Sample
from hgr_lightning.data.splits import Split, partition_by_hash
from hgr_lightning.evaluation.metrics import describe_absent_classes
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.utils.files import compute_digest

EXAMPLE_COUNT = 6


@dataclass(frozen=True)
class StageResult:
    """A complete stage in the cache. `record` is the JSON data that its computation returned."""

    key: str
    directory: Path
    record: dict[str, Any]
    reused: bool

    @property
    def model_directory(self) -> Path:
        return self.directory / "model"

    @property
    def mask_directory(self) -> Path:
        return self.directory / "masks"


@dataclass(frozen=True)
class RunData:
    """The data of a run, with the notes that a reader of its scores needs."""

    mask_reader: MaskReader
    split: Split
    notes: Sequence[str]
    ambiguously_oriented: Sequence[Sample]

    @property
    def labels(self) -> LabelSet:
        return self.mask_reader.labels

    @property
    def examples(self) -> list[Sample]:
        """The val samples that reports show."""
        return partition_by_hash(self.split.val, EXAMPLE_COUNT, "examples")[0]


@dataclass(frozen=True)
class PhaseResult:
    """A trained network and its val metrics. The fields with defaults belong to an R-Net.

    Attributes:
        pseudo_labels: The rectified masks of the unlabeled images.
        pseudo_label_metrics: The metrics of the "raw" and the "rectified" masks against the hidden ground truth.
        ranking: The unlabeled images by disagreement, in ranking.json.
    """

    training: StageResult
    val_masks: StageResult
    metrics: dict[str, Any]
    saliency: StageResult | None = None
    pseudo_labels: StageResult | None = None
    pseudo_label_metrics: dict[str, Any] = field(default_factory=dict)
    ranking: StageResult | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.metrics,
            "reused": self.training.reused,
            "resumed_from_step": 0 if self.training.reused else self.training.record["resumed_from_step"],
            "steps": self.training.record["steps"],
            "folder": self.training.key,
            **({"pseudo_labels": self.pseudo_label_metrics} if self.pseudo_label_metrics else {}),
        }


@dataclass(frozen=True)
class RunResult:
    """`phases` holds the first "snet", and the "rnet" and "retrain" of the last round, as far as they ran."""

    data: RunData
    phases: dict[str, PhaseResult]
    notes: Sequence[str]

    @property
    def selected_phase(self) -> str:
        """The S-Net phase with the higher val mIoU."""
        candidates = [name for name in ("retrain", "snet") if name in self.phases]
        return max(candidates, key=lambda name: self.phases[name].metrics["miou"])

    @property
    def final_miou(self) -> float:
        return list(self.phases.values())[-1].metrics["miou"]

    def collect_notes(self) -> list[str]:
        """Return the notes on the data and the run, followed by those on its scores."""
        notes = [*self.notes, *describe_absent_classes(self.phases["snet"].metrics)]
        if "rnet" in self.phases and (metrics := self.phases["rnet"].pseudo_label_metrics):
            notes.append(
                f"On the {metrics['raw']['photos']} train images whose masks were hidden, the raw masks score "
                f"{metrics['raw']['miou']:.2f} mIoU and the rectified ones {metrics['rectified']['miou']:.2f}."
            )
        if "retrain" in self.phases:
            notes.append(
                "model/ holds the retrained S-Net, selected because its val mIoU is at least the first S-Net's."
                if self.selected_phase == "retrain"
                else "model/ holds the first S-Net, selected because retraining lowered the val mIoU."
            )
        return notes

    def build_metrics(self) -> dict[str, Any]:
        """Return the contents of metrics.json."""
        contents = [
            (phase.training.key, phase.metrics, phase.pseudo_label_metrics, phase.ranking and phase.ranking.key)
            for phase in self.phases.values()
        ]
        return {
            **{name: phase.to_dict() for name, phase in self.phases.items()},
            "selected": self.selected_phase,
            "notes": self.collect_notes(),
            "result_id": compute_digest(contents)[:8],
        }

    def flatten_metrics(self) -> dict[str, float]:
        """Return every percentage that is defined, by names such as `snet_miou` and `rnet_iou/hair`."""
        flat: dict[str, float] = {}
        for name, phase in self.phases.items():
            values = {key: value for key, value in phase.metrics.items() if isinstance(value, float)}
            values |= {key: phase.metrics[key]["percent"] for key in ("swapped_parts", "split_parts")}
            values |= {f"hidden_{kind}_miou": scores["miou"] for kind, scores in phase.pseudo_label_metrics.items()}
            values |= {f"iou/{class_name}": iou for class_name, iou in phase.metrics["iou"].items()}
            flat |= {f"{name}_{key}": value for key, value in values.items() if value is not None}
        return flat
