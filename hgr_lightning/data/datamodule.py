"""The LightningDataModule of every data set and both networks."""

import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from hgr_lightning.config.defaults import load_data_settings, load_network_settings
from hgr_lightning.config.settings import MaskNoise
from hgr_lightning.data.catalog import Catalog, Sample
from hgr_lightning.data.datasets import TrainDataset, ValidationDataset
from hgr_lightning.data.formats.registry import read_catalog
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.loading import DistributedStepSampler, create_loader, resolve_num_workers
from hgr_lightning.data.preparation import prepare_data
from hgr_lightning.data.training_data import DataSplits, TrainingData
from hgr_lightning.data.training_record import TrainingRecord
from hgr_lightning.data.transforms import Augmentation
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.masks import write_mask
from hgr_lightning.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)
_NETWORK_SETTINGS = ("size", "batch_size", "zoom", "color", *MaskNoise.model_fields)


class HumanParsingDataModule(LightningDataModule):
    """Loads a human parsing data set.

    A training batch is (images, targets) or, for an R-Net, (images, input masks, targets). Images are uint8
    batch × height × width × RGB, and masks are uint8 batch × height × width. A validation or prediction batch is
    one image: (network inputs, target at the image's size, whether it is a real sample and not padding).

    Args:
        root: The data set's directory, or splits that are already prepared.
        dataset: "lip", "atr", "ccp" or "folder".
        input_masks: For an R-Net, a function from an image's path to its predicted class ids, such as a `Parser`.
        seed: The seed of the order, the augmentation and the labeled subset.
        num_workers: DataLoader processes for each device.
        batches: The indices of the batches of one epoch. By default, an epoch covers each image once.
        **settings: `size`, `batch_size`, `zoom`, `color`, `mask_dropout` and `mask_errors`, which default to the
            paper's recipe, and any `data` setting, such as `labeled_fraction`.
    """

    def __init__(
        self,
        root: str | Path | DataSplits,
        dataset: str = "lip",
        *,
        input_masks: Callable[[str], np.ndarray] | None = None,
        seed: int = 0,
        num_workers: int | Literal["auto"] = "auto",
        batches: range | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        network_overrides = {key: settings.pop(key) for key in _NETWORK_SETTINGS if key in settings}
        self.network_settings = load_network_settings("rnet", **network_overrides)
        self.size, self.batch_size = self.network_settings.size, self.network_settings.batch_size
        self.seed, self.num_workers, self.batches, self._predict_mask = seed, num_workers, batches, input_masks
        self._splits = root if isinstance(root, DataSplits) else None
        self.training_record: TrainingRecord | None = None
        if self._splits is None:
            self.data_settings = load_data_settings(dataset, **{"root": root, "split_seed": seed} | settings)
            self._temporary_directory = tempfile.TemporaryDirectory()

    @cached_property
    def _catalog(self) -> Catalog:
        return read_catalog(self.data_settings, Path(self._temporary_directory.name))

    @property
    def labels(self) -> LabelSet:
        return self._splits.train.mask_reader.labels if self._splits else self._catalog.labels

    @property
    def num_classes(self) -> int:
        return len(self.labels)

    @property
    def splits(self) -> DataSplits:
        self.setup()
        assert self._splits is not None
        return self._splits

    def _write_input_masks(self, name: str, samples: Sequence[Sample]) -> Path | None:
        if self._predict_mask is None:
            return None
        directory = Path(self._temporary_directory.name, name)
        for sample in create_progress_bar("predict", len(samples), samples):
            write_mask(sample.get_mask_path(directory), self._predict_mask(sample.image), self.labels)
        return directory

    def setup(self, stage: str | None = None) -> None:
        """Validate and split the files, and predict an R-Net's input masks. Later calls do nothing."""
        if self._splits is not None:
            return
        settings = self.data_settings.model_copy(update={"unlabeled": ()})
        catalog, split, fingerprints, notes = prepare_data(self._catalog, settings, None, RunHistory())
        for note in notes:
            logger.warning(note)
        data = TrainingData(catalog.mask_reader, split.labeled)
        if input_masks := self._write_input_masks("train", split.labeled):
            data = replace(
                data, input_masks=input_masks, noise=MaskNoise(**self.network_settings.select_fields(MaskNoise))
            )
        self._splits = DataSplits(data, split.val, self._write_input_masks("val", split.val))
        self.training_record = TrainingRecord().extend(split.labeled, [], fingerprints)
        self._predict_mask = None

    def _create_sampler(
        self, image_count: int, batch_size: int, batches: range | None = None
    ) -> DistributedStepSampler:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        batches = batches or range(math.ceil(image_count / (batch_size * world_size)))
        return DistributedStepSampler(batches, batch_size, rank, world_size)

    def _create_loader(self, dataset: Dataset, sampler: DistributedStepSampler) -> DataLoader:
        device_type = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        num_workers = resolve_num_workers(
            self.num_workers, device_type, self.trainer.num_devices if self.trainer else 1
        )
        return create_loader(dataset, sampler, num_workers, pin_memory=device_type == "cuda")

    def train_dataloader(self) -> DataLoader:
        data, settings = self.splits.train, self.network_settings
        dataset = TrainDataset(data, Augmentation(self.labels, self.size, settings.zoom, settings.color), self.seed)
        image_count = len(data.labeled) + len(data.unlabeled)
        return self._create_loader(dataset, self._create_sampler(image_count, self.batch_size, self.batches))

    def val_dataloader(self) -> DataLoader:
        splits = self.splits
        # The batch size is 1, because each target has its image's size.
        sampler = self._create_sampler(len(splits.val), 1)
        sampler.repeats_each_epoch = True
        dataset = ValidationDataset(splits.val, splits.train.mask_reader, self.size, splits.val_input_masks)
        return self._create_loader(dataset, sampler)

    def predict_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, UserError):
            raise batch
        return batch
