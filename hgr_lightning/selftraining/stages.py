"""The stages that phases consist of, each with the key fields that determine its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hgr_lightning.config.filenames import RANKING
from hgr_lightning.config.settings import MaskNoise, Recipe, RunSettings, TTASettings
from hgr_lightning.data.catalog import Sample
from hgr_lightning.data.training_data import DataSplits, TrainingData
from hgr_lightning.data.validation import DatasetFingerprints
from hgr_lightning.distributed.launcher import run_in_workers
from hgr_lightning.distributed.protocol import Progress
from hgr_lightning.errors import UserError
from hgr_lightning.evaluation.results import RunData, StageResult
from hgr_lightning.evaluation.scoring import score_masks
from hgr_lightning.imaging.masks import read_index_mask
from hgr_lightning.models.sources import list_model_files
from hgr_lightning.models.specs import CacheSpec, ModelInitSpec
from hgr_lightning.selftraining.jobs import Job, PredictJob, SaliencyJob, ValidateModelsJob, dispatch_job
from hgr_lightning.selftraining.ranking import rank_by_disagreement
from hgr_lightning.selftraining.stage_cache import StageCache
from hgr_lightning.training.job import TrainJob
from hgr_lightning.utils.code_digest import compute_component_digest
from hgr_lightning.utils.files import compute_file_digest, write_json
from hgr_lightning.utils.progress import create_progress_bar

RowHandler = Callable[[Sequence[dict[str, float]]], None]
MIN_BATCH_SIZE_FOR_LOCAL_BATCHNORM = 8
# These enter a key as the resulting step count and global batch size.
_DERIVED_RECIPE_FIELDS = {"epochs", "steps", "min_steps", "max_steps", "batch_size"}
_CODE_KINDS = {TrainJob: "train", PredictJob: "predict", SaliencyJob: "saliency", ValidateModelsJob: "initialize"}


def compute_step_count(recipe: Recipe, image_count: int, global_batch_size: int) -> int:
    steps_by_epochs = max(recipe.min_steps, math.ceil(recipe.epochs * image_count / global_batch_size))
    return recipe.steps or min(steps_by_epochs, recipe.max_steps or steps_by_epochs)


def _get_weights_key(pretrained: bool | str) -> bool | str:
    if isinstance(pretrained, str) and not Path(pretrained).is_file():
        raise UserError(f"pretrained={pretrained} is not a file. Expected true, false or a file of timm weights.")
    return compute_file_digest(Path(pretrained)) if isinstance(pretrained, str) else pretrained


def _get_init_key(init_spec: ModelInitSpec) -> Any:
    if init_spec.model is None:
        return [init_spec.kind, init_spec.architecture, _get_weights_key(init_spec.pretrained)]
    return init_spec.stage_key or [compute_file_digest(path) for path in list_model_files(init_spec.model)]


class StageRunner:
    """Computes the stages of a run through its cache. `on_rows` receives the metrics that training logs."""

    def __init__(
        self,
        settings: RunSettings,
        cache: StageCache,
        data: RunData,
        fingerprints: DatasetFingerprints,
        on_rows: RowHandler,
    ) -> None:
        self.settings, self.cache, self.context = settings, cache, cache.context
        self.data, self.fingerprints, self.on_rows = data, fingerprints, on_rows

    def _run_cached_job(self, name: str, key_fields: dict[str, Any], job: Job) -> StageResult:
        bars: list[Any] = []

        def show_progress(progress: Progress) -> None:
            if not bars:
                bars.append(create_progress_bar(name, progress.total, initial=progress.done))
            if progress.rows:
                self.on_rows(progress.rows)
                if loss := progress.rows[-1].get("train/loss"):
                    bars[0].set_postfix(loss=f"{loss:.3f}", refresh=False)
            bars[0].update(progress.done - bars[0].n)

        def compute(directory: Path) -> dict[str, Any]:
            backend = self.context.training_backend if isinstance(job, TrainJob) else "gloo"
            return run_in_workers(partial(dispatch_job, job, directory), self.context, backend, show_progress)

        try:
            return self.cache.get_or_compute(name, _CODE_KINDS[type(job)], key_fields, compute)
        finally:
            for bar in bars:
                bar.close()

    def _run_on_rank_zero(
        self, name: str, key_fields: dict[str, Any], compute: Callable[[Path], dict[str, Any]]
    ) -> StageResult:
        return self.cache.get_or_compute(
            name, name, key_fields, lambda directory: self.context.run_on_rank_zero(partial(compute, directory))
        )

    def _get_global_batch_size(self, recipe: Recipe) -> int:
        return recipe.batch_size * self.context.world_size * self.settings.trainer.accumulate

    def count_steps(self, recipe: Recipe, image_count: int) -> int:
        return compute_step_count(recipe, image_count, self._get_global_batch_size(recipe))

    def _get_feature_cache(self) -> CacheSpec | None:
        rnet = self.settings.rnet
        if not (rnet.frozen and rnet.cache_gb):
            return None
        weights = _get_weights_key(rnet.pretrained) or ["random", self.settings.seed]
        key_fields = {"encoder": [rnet.encoder, rnet.output_stride, weights], "precision": self.context.precision}
        return CacheSpec(self.cache.get_stage_directory("features", "features", key_fields), rnet.cache_gb)

    def _uses_sync_batchnorm(self, recipe: Recipe) -> bool:
        setting = self.settings.trainer.sync_batchnorm
        is_requested = recipe.batch_size < MIN_BATCH_SIZE_FOR_LOCAL_BATCHNORM if setting == "auto" else setting
        return bool(is_requested) and self.context.world_size > 1 and self.context.device_type == "cuda"

    def _get_callback_key_fields(self, val_input_masks: StageResult | None) -> dict[str, Any]:
        """Return the key fields of the callbacks, which can change weights based on logged and val metrics."""
        trainer, val = self.settings.trainer, self.data.split.val
        if not trainer.callbacks:
            return {}
        return {
            "callbacks": [list(trainer.callbacks.values()), compute_component_digest(trainer.callbacks)],
            "logging": [trainer.log_every, trainer.validations],
            "val": [self.fingerprints.hash_images(val), self.fingerprints.hash_masks(val)],
            "val_input_masks": val_input_masks and val_input_masks.key,
        }

    def validate_models(self, init_specs: Sequence[ModelInitSpec]) -> None:
        key_fields = {"models": [_get_init_key(init_spec) for init_spec in init_specs]}
        self._run_cached_job("initialize", key_fields, ValidateModelsJob(init_specs))

    def _train_network(
        self,
        phase: str,
        init_spec: ModelInitSpec,
        recipe: Recipe,
        data: TrainingData,
        data_key_fields: dict[str, Any],
        val_input_masks: StageResult | None = None,
    ) -> StageResult:
        settings, is_rnet = self.settings, init_spec.kind == "rnet"
        job = TrainJob(
            phase=phase,
            init_spec=init_spec,
            size=settings.rnet.size if is_rnet else settings.snet.size,
            recipe=recipe,
            steps=self.count_steps(recipe, len(data.labeled) + len(data.unlabeled)),
            seed=settings.seed,
            data=DataSplits(data, self.data.split.val, val_input_masks.mask_directory if val_input_masks else None),
            trainer=settings.trainer,
            sync_batchnorm=self._uses_sync_batchnorm(recipe),
            cache=self._get_feature_cache() if is_rnet and data.views else None,
        )
        key_fields = {
            "init": _get_init_key(init_spec),
            "size": job.size,
            "recipe": {k: v for k, v in recipe.select_fields(Recipe).items() if k not in _DERIVED_RECIPE_FIELDS},
            "loss_code": compute_component_digest(recipe.loss),
            "steps": job.steps,
            "global_batch_size": self._get_global_batch_size(recipe),
            "batchnorm_batch_size": recipe.batch_size * (self.context.world_size if job.sync_batchnorm else 1),
            "precision": self.context.precision,
            "seed": settings.seed,
            "labels": self.data.labels.to_dict(),
            "images": self.fingerprints.hash_images(data.labeled),
            "masks": self.fingerprints.hash_masks(data.labeled),
            **data_key_fields,
            **self._get_callback_key_fields(val_input_masks),
        }
        return self._run_cached_job(phase, key_fields, job)

    def train_snet(
        self, phase: str, init_spec: ModelInitSpec, recipe: Recipe, pseudo_labels: StageResult | None = None
    ) -> StageResult:
        """Train an S-Net on the labeled images and, with `pseudo_labels`, on the unlabeled ones."""
        split = self.data.split
        data = TrainingData(self.data.mask_reader, split.labeled)
        if pseudo_labels is None:
            return self._train_network(phase, init_spec, recipe, data, {})
        fraction = self.settings.retrain.labeled_share
        data = replace(
            data, unlabeled=split.unlabeled, pseudo_labels=pseudo_labels.mask_directory, labeled_share=fraction
        )
        return self._train_network(phase, init_spec, recipe, data, {"pseudo_labels": [pseudo_labels.key, fraction]})

    def train_rnet(
        self, init_spec: ModelInitSpec, input_masks: StageResult, val_input_masks: StageResult
    ) -> StageResult:
        """Train an R-Net to map an S-Net's masks of the labeled images to their ground truth."""
        rnet = self.settings.rnet
        noise = rnet.select_fields(MaskNoise)
        data = TrainingData(
            self.data.mask_reader,
            self.data.split.labeled,
            input_masks=input_masks.mask_directory,
            noise=MaskNoise(**noise),
            views=rnet.views,
        )
        key_fields = {"input_masks": input_masks.key, "noise": noise, "views": rnet.views}
        return self._train_network("rnet", init_spec, rnet, data, key_fields, val_input_masks)

    def predict_masks(
        self, model: StageResult, samples: Sequence[Sample], tta: TTASettings, input_masks: StageResult | None = None
    ) -> StageResult:
        """Predict an S-Net's masks or, with `input_masks`, an R-Net's corrections of those."""
        key_fields = {
            "model": model.key,
            "images": self.fingerprints.hash_images(samples),
            "input_masks": input_masks and input_masks.key,
            "tta": tta.model_dump(),
            "precision": self.context.precision,
        }
        job = PredictJob(
            model=model.model_directory,
            samples=[sample._replace(mask=None) for sample in samples],
            input_masks=input_masks.mask_directory if input_masks else None,
            tta=tta,
            batch_size=self.settings.trainer.predict_batch_size,
            cache=self._get_feature_cache() if input_masks else None,
        )
        return self._run_cached_job("rectify" if input_masks else "predict", key_fields, job)

    def score_masks(self, masks: StageResult, samples: Sequence[Sample]) -> dict[str, Any]:
        """Return the metrics of `masks` against the ground truth of `samples`."""

        def compute_metrics(_directory: Path) -> dict[str, Any]:
            paths = {sample.id: sample.get_mask_path(masks.mask_directory) for sample in samples}
            return score_masks(samples, self.data.mask_reader, paths, read_index_mask).to_dict()

        key_fields = {"masks": masks.key, "ground_truth": self.fingerprints.hash_masks(samples)}
        return self._run_on_rank_zero("score", key_fields, compute_metrics).record

    def rank_images(self, raw: StageResult, rectified: StageResult, samples: Sequence[Sample]) -> StageResult:
        def write_ranking(directory: Path) -> dict[str, Any]:
            write_json(directory / RANKING, rank_by_disagreement(raw.mask_directory, rectified.mask_directory, samples))
            return {}

        return self._run_on_rank_zero("ranking", {"masks": rectified.key}, write_ranking)

    def compute_saliency(self, rnet: StageResult, input_masks: StageResult) -> StageResult:
        samples = self.data.examples
        key_fields = {"model": rnet.key, "images": self.fingerprints.hash_images(samples), "masks": input_masks.key}
        job = SaliencyJob(rnet.model_directory, samples, input_masks.mask_directory)
        return self._run_cached_job("saliency", key_fields, job)
