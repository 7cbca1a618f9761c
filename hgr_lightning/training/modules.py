"""The LightningModules of the S-Net and the R-Net."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from hgr_lightning.config.defaults import load_network_settings
from hgr_lightning.config.settings import Recipe, RNetArchitecture, SNetArchitecture
from hgr_lightning.data.statistics import compute_class_weights, count_class_adjacency
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.errors import UserError
from hgr_lightning.evaluation.metrics import compute_metrics
from hgr_lightning.imaging.geometry import Letterbox
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.serialization import ModelBundle, create_model
from hgr_lightning.training.confusion_matrix import ConfusionMatrix
from hgr_lightning.training.cuda_graph import CudaGraphRunner, Losses
from hgr_lightning.training.losses import compute_edge_loss, compute_parsing_loss
from hgr_lightning.training.optimizer import build_optimizer, build_scheduler
from hgr_lightning.utils.components import instantiate

if TYPE_CHECKING:
    from hgr_lightning.data.datamodule import HumanParsingDataModule
    from hgr_lightning.data.training_record import TrainingRecord

AUXILIARY_LOSS_WEIGHT = 0.4
# The settings of a recipe that a module applies. The others belong to the DataModule or the Trainer.
_MODULE_SETTINGS = {"pretrained", "optimizer", "lr", "encoder_lr_scale", "weight_decay", "warmup", "gradient_clip"}
_MODULE_SETTINGS |= {"loss", "dice", "balance", "loss_stride"}

EvaluationBatch = tuple[list[Tensor], Tensor, Tensor]


@dataclass
class StepSchedule:
    """A fit from `first_step` to `total_steps` whose random numbers depend only on `seed` and the step."""

    total_steps: int
    seed: int
    first_step: int = 0
    optimizer_state: dict[str, Any] | None = None


class ParsingModule(LightningModule):
    """Trains a network with a recipe's losses, optimizer and schedule.

    Logs `train/loss` and its terms, averaged over the logging interval, `train/lr` and `curve/val_miou`.

    Args:
        model: The network, which is trained in place, with its labels and input size.
        recipe: The optimizer and loss settings.
        data: The training data, from which class statistics are computed. None keeps them uniform.
        schedule: Makes the fit exactly resumable. By default, the Trainer determines the number of steps.
        use_cuda_graph: Whether to capture the forward and backward pass.
    """

    kind: ClassVar[str]
    architecture_class: ClassVar[type[SNetArchitecture]]
    class_weights: Tensor

    def __init__(
        self,
        model: ModelBundle,
        recipe: Recipe,
        data: TrainingData | None = None,
        *,
        schedule: StepSchedule | None = None,
        use_cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.recipe, self.schedule, self.use_cuda_graph = model, recipe, schedule, use_cuda_graph
        model.network.get_encoder().freeze_unused_parameters()
        self.network: Any = model.network.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("class_weights", torch.ones(len(model.labels)))
        self.custom_loss = instantiate(recipe.loss, self.kind)
        self.confusion_matrix = ConfusionMatrix(len(model.labels))
        self.training_record: TrainingRecord | None = None
        self._graph_runner: CudaGraphRunner | None = None
        self._recent_losses: deque[Tensor] = deque()
        if data is not None:
            self.initialize_statistics(data)

    @classmethod
    def from_datamodule(cls, datamodule: "HumanParsingDataModule", recipe: str = "paper", **settings: Any) -> Self:
        """Create a new network for a DataModule's classes and input size.

        Args:
            datamodule: The data. It is set up by this call.
            recipe: "paper" or "adamw".
            **settings: Architecture, optimizer and loss settings, named as under `snet` or `rnet` in a run.
        """
        if unknown := sorted(settings.keys() - _MODULE_SETTINGS - cls.architecture_class.model_fields.keys()):
            raise UserError(f"{cls.__name__} has no setting {unknown[0]}. The DataModule or the Trainer may have it.")
        if (datamodule.splits.train.input_masks is None) != (cls.kind == "snet"):
            raise UserError("An RNetModule needs a DataModule with input_masks, and an SNetModule one without.")
        resolved = load_network_settings(cls.kind, recipe, **settings)
        architecture = resolved.select_fields(cls.architecture_class)
        model = create_model(cls.kind, architecture, datamodule.labels, datamodule.size, resolved.pretrained)
        module = cls(model, resolved, datamodule.splits.train)
        module.training_record = datamodule.training_record
        return module

    def initialize_statistics(self, data: TrainingData) -> None:
        """Set the values that derive from the labeled masks as a whole."""
        self.class_weights.copy_(torch.from_numpy(compute_class_weights(data, self.recipe.balance)))

    def save_pretrained(self, directory: str | Path) -> None:
        """Write a model directory that `Parser` or `Rectifier` loads. Only rank 0 writes."""
        if self.global_rank == 0:
            self.model.save(Path(directory))
            if self.training_record:
                self.training_record.write(Path(directory))

    @property
    def completed_steps(self) -> int:
        return self.global_step + (self.schedule.first_step if self.schedule else 0)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return batch × classes × height/4 × width/4 logits for uint8 images and, for an R-Net, input masks."""
        return self.network(*inputs)

    def compute_head_loss(self, logits: Tensor, targets: Tensor, dice: float = 0.0) -> Tensor:
        """Return the loss of one parsing head: the recipe's `loss`, or else weighted cross-entropy and Dice."""
        if self.custom_loss is None:
            return compute_parsing_loss(logits, targets, self.class_weights, dice, self.recipe.loss_stride)
        with torch.autocast(logits.device.type, enabled=False):
            return self.custom_loss(upsample(logits.float(), targets.shape[-2:]).contiguous(), targets.long())

    def compute_losses(self, inputs: Sequence[Tensor], targets: Tensor) -> Losses:
        """Return each term of the loss by name."""
        raise NotImplementedError

    def compute_total_loss(self, batch: Sequence[Tensor]) -> Losses:
        """Return the terms of a training batch's loss, and their sum as "loss"."""
        losses = self.compute_losses(batch[:-1], batch[-1])
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.network, self.recipe)
        schedule = self.schedule or StepSchedule(int(self.trainer.estimated_stepping_batches), seed=0)
        if schedule.total_steps < 1:
            raise UserError(
                "The learning rate decays over the whole fit, so the Trainer needs max_epochs or max_steps."
            )
        if schedule.optimizer_state:
            optimizer.load_state_dict(schedule.optimizer_state)
            schedule.optimizer_state = None
        scheduler = build_scheduler(optimizer, self.recipe.warmup, schedule.total_steps, schedule.first_step)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping rejects fused optimizers under mixed precision.
        if limit := gradient_clip_val or self.recipe.gradient_clip:
            if self.trainer.scaler:
                self.trainer.scaler.unscale_(optimizer)
            by_value = gradient_clip_algorithm == "value"
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(self.parameters(), limit)

    def on_train_batch_start(self, batch: Any, batch_index: int) -> None:
        if self.schedule:
            micro_batch_index = batch_index % self.trainer.accumulate_grad_batches
            seed = hash((self.schedule.seed, self.completed_steps, micro_batch_index, self.global_rank))
            torch.manual_seed(seed % (1 << 63))

    def _log_training_metrics(self, losses: Losses) -> None:
        self._recent_losses.append(torch.stack(list(losses.values())).detach())
        logging_interval = max(1, self.trainer.log_every_n_steps)  # type: ignore[attr-defined]
        if len(self._recent_losses) > logging_interval * self.trainer.accumulate_grad_batches:
            self._recent_losses.popleft()
        for name, mean in zip(losses, torch.stack(list(self._recent_losses)).mean(0), strict=True):
            self.log(f"train/{name}", mean, prog_bar=name == "loss" and self.trainer.progress_bar_callback is not None)
        # These are CPU tensors, because Lightning copies a float to the GPU, which waits for the queued kernels.
        self.log("train/lr", torch.tensor(self.trainer.optimizers[0].param_groups[0]["lr"]))
        if self.schedule:
            self.log("step", torch.tensor(self.completed_steps + 1.0))

    def training_step(self, batch: Sequence[Tensor], batch_index: int) -> Tensor:
        if self.use_cuda_graph:
            self._graph_runner = self._graph_runner or CudaGraphRunner(
                self.compute_total_loss,
                self.network,
                batch,
                accumulation_steps=self.trainer.accumulate_grad_batches,
                world_size=self.trainer.world_size,
                scaler=self.trainer.scaler,
            )
            losses = self._graph_runner(batch, batch_index % self.trainer.accumulate_grad_batches)
        else:
            losses = self.compute_total_loss(batch)
        self._log_training_metrics(losses)
        return losses["loss"]

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if self._graph_runner:
            self._graph_runner.attach_gradients()
        else:
            super().backward(*args, **kwargs)

    def _predict_mask(self, inputs: Sequence[Tensor], target: Tensor) -> Tensor:
        return Letterbox((target.shape[1], target.shape[2]), self.model.size).restore_mask(self(*inputs)[0])

    def predict_step(self, batch: EvaluationBatch, batch_index: int) -> Tensor | None:
        """Return the uint8 mask at the image's size, or None for the padding of the last batch."""
        inputs, target, is_valid = batch
        return self._predict_mask(inputs, target) if is_valid else None

    def validation_step(self, batch: EvaluationBatch, batch_index: int) -> None:
        inputs, target, is_valid = batch
        self.confusion_matrix.update(self._predict_mask(inputs, target), target[0], bool(is_valid))

    def on_validation_epoch_end(self) -> None:
        miou = compute_metrics(self.confusion_matrix.compute().cpu().numpy(), self.model.labels.names)["miou"]
        self.confusion_matrix.reset()
        values = {"curve/val_miou": miou} | ({"step": float(self.completed_steps)} if self.schedule else {})
        self.log_dict(values, prog_bar=True, sync_dist=True)


class SNetModule(ParsingModule):
    """Trains CE2P on its fused head, its decoder head and its edge head."""

    kind, architecture_class = "snet", SNetArchitecture

    def compute_losses(self, inputs: Sequence[Tensor], targets: Tensor) -> Losses:
        output = self.network.forward_all_heads(*inputs)
        return {
            "loss_parsing": self.compute_head_loss(output.fused, targets, self.recipe.dice),
            "loss_decoder": self.compute_head_loss(output.parsing, targets),
            "loss_edge": compute_edge_loss(output.edge, targets, self.recipe.loss_stride),
        }


class RNetModule(ParsingModule):
    """Trains the R-Net on its output and, with `nodes=parts`, on LCM's auxiliary head."""

    kind, architecture_class = "rnet", RNetArchitecture

    def initialize_statistics(self, data: TrainingData) -> None:
        super().initialize_statistics(data)
        self.network.initialize_adjacency(torch.tensor(count_class_adjacency(data)).float())

    def compute_losses(self, inputs: Sequence[Tensor], targets: Tensor) -> Losses:
        output = self.network.forward_all_heads(*inputs)
        losses = {"loss_parsing": self.compute_head_loss(output.logits, targets, self.recipe.dice)}
        if output.auxiliary_logits is not None:
            # The key is a W&B metric name.
            losses["loss_first_guess"] = AUXILIARY_LOSS_WEIGHT * self.compute_head_loss(
                output.auxiliary_logits, targets
            )
        return losses


MODULE_BY_KIND: dict[str, type[ParsingModule]] = {"snet": SNetModule, "rnet": RNetModule}
