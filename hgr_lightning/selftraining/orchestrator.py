"""The self-training method: train the S-Net, predict, train the R-Net, rectify, retrain."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hgr_lightning.config.settings import RNetArchitecture, SNetArchitecture, TTASettings
from hgr_lightning.evaluation.results import PhaseResult, RunResult, StageResult
from hgr_lightning.models.sources import locate_model
from hgr_lightning.models.specs import ModelInitSpec
from hgr_lightning.reporting.tracking import Tracker
from hgr_lightning.selftraining.stages import StageRunner

logger = logging.getLogger(__name__)
NO_TTA = TTASettings(flip=False, scales=(1.0,))


class SelfTrainingOrchestrator:
    """Composes stages into phases, and phases into a run."""

    def __init__(self, stages: StageRunner, tracker: Tracker) -> None:
        self.stages, self.tracker = stages, tracker
        self.settings, self.split = stages.settings, stages.data.split
        snet, rnet = self.settings.snet, self.settings.rnet
        initial_model = locate_model(snet.init).absolute() if snet.init else None
        self.snet_init = ModelInitSpec("snet", snet.select_fields(SNetArchitecture), snet.pretrained, initial_model)
        self.rnet_init = ModelInitSpec("rnet", rnet.select_fields(RNetArchitecture), rnet.pretrained)

    def _score_snet(self, training: StageResult) -> PhaseResult:
        val_masks = self.stages.predict_masks(training, self.split.val, NO_TTA)
        return PhaseResult(training, val_masks, self.stages.score_masks(val_masks, self.split.val))

    def _run_snet_phase(self) -> PhaseResult:
        return self._score_snet(self.stages.train_snet("snet", self.snet_init, self.settings.snet))

    def _run_rnet_phase(self, snet: StageResult) -> PhaseResult:
        stages, split, rnet, snet_tta = self.stages, self.split, self.settings.rnet, self.settings.snet.pseudo_labels
        scales = tuple(scale * rnet.training_mask_scale for scale in snet_tta.scales)
        train_inputs = stages.predict_masks(snet, split.labeled, snet_tta.model_copy(update={"scales": scales}))
        val_inputs = stages.predict_masks(snet, split.val, snet_tta)
        training = stages.train_rnet(self.rnet_init, train_inputs, val_inputs)
        val_masks = stages.predict_masks(training, split.val, rnet.pseudo_labels, val_inputs)
        saliency = stages.compute_saliency(training, val_inputs)
        result = PhaseResult(training, val_masks, stages.score_masks(val_masks, split.val), saliency)
        if not split.unlabeled:
            return result
        raw = stages.predict_masks(snet, split.unlabeled, snet_tta)
        rectified = stages.predict_masks(training, split.unlabeled, rnet.pseudo_labels, raw)
        scored_masks = {"raw": raw, "rectified": rectified} if split.hidden else {}
        return replace(
            result,
            pseudo_labels=rectified,
            pseudo_label_metrics={
                kind: stages.score_masks(masks, split.hidden) for kind, masks in scored_masks.items()
            },
            ranking=stages.rank_images(raw, rectified, split.unlabeled),
        )

    def _run_retrain_phase(self, snet: StageResult, rnet: PhaseResult | None) -> PhaseResult:
        recipe, init_spec, split = self.settings.retrain, self.snet_init, self.split
        if recipe.start == "snet":
            init_spec = replace(init_spec, model=snet.model_directory, stage_key=snet.key)
        pseudo_labels = rnet.pseudo_labels if rnet and recipe.masks == "rectified" else None
        if recipe.masks == "raw":
            pseudo_labels = self.stages.predict_masks(snet, split.unlabeled, self.settings.snet.pseudo_labels)
        # Counted over all images, so that the supervised control takes as many steps as retraining.
        steps = self.stages.count_steps(recipe, len(split.labeled) + len(split.unlabeled))
        recipe = recipe.model_copy(update={"steps": steps})
        return self._score_snet(self.stages.train_snet("retrain", init_spec, recipe, pseudo_labels))

    def _track_phase(self, name: str, round_number: int, run_phase: Callable[[], PhaseResult]) -> PhaseResult:
        """Run a phase, and log it to the terminal and, if any of its stages was computed, to W&B."""
        log = logger.info if self.stages.context.is_global_zero else logger.debug
        log(f"Phase {name}" + (f", round {round_number}" if self.settings.rounds > 1 else ""))
        computed_before = self.stages.cache.computed_count
        with self.tracker.track_phase(name, round_number):
            result = run_phase()
            if self.stages.cache.computed_count > computed_before:
                self.tracker.log_phase_result(result, self.stages.data)
        resumed_step = result.to_dict()["resumed_from_step"]
        origin = ", reused" if result.training.reused else f", resumed from step {resumed_step}" if resumed_step else ""
        log(f"  val mIoU {result.metrics['miou']:.2f}{origin}")
        return result

    def _collect_notes(self, phases: dict[str, PhaseResult]) -> list[str]:
        notes, retrain = list(self.stages.data.notes), self.settings.retrain
        if self.settings.phase == "retrain" and "retrain" not in phases:
            notes.append("There are no unlabeled images, so the S-Net was not retrained.")
        if "retrain" in phases and retrain.masks != "none" and retrain.start == "snet":
            notes.append(
                "Retraining also adds steps. retrain.masks=none measures those steps without unlabeled images."
            )
        if stale_stages := ", ".join(sorted(self.stages.cache.stale_stages)):
            notes.append(f"reuse_stale_code=true reused these stages from other code: {stale_stages}.")
        return notes

    def run(self) -> RunResult:
        """Run the phases up to `settings.phase`, for `settings.rounds` rounds."""
        settings = self.settings
        needs_rnet = settings.phase == "rnet" or (settings.phase == "retrain" and settings.retrain.masks == "rectified")
        can_retrain = bool(self.split.unlabeled) or settings.retrain.masks == "none"
        round_count = 0 if settings.phase == "snet" else settings.rounds if can_retrain else 1
        self.stages.validate_models([self.snet_init, self.rnet_init] if needs_rnet else [self.snet_init])
        phases = {"snet": self._track_phase("snet", 1, self._run_snet_phase)}
        for round_number in range(1, round_count + 1):
            snet = phases.pop("retrain", phases["snet"]).training
            if needs_rnet:
                phases["rnet"] = self._track_phase("rnet", round_number, partial(self._run_rnet_phase, snet))
            if can_retrain and (settings.phase == "retrain" or round_number < round_count):
                run_phase = partial(self._run_retrain_phase, snet, phases.get("rnet"))
                phases["retrain"] = self._track_phase("retrain", round_number, run_phase)
        return RunResult(self.stages.data, phases, self._collect_notes(phases))
