"""GPU code paths, compared with eager mode or with the CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from experiments.reference import compute_reference_loss, run_reference_network
from hgr_lightning import Parser, Rectifier, run_experiment
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.models.serialization import create_model, load_model
from hgr_lightning.training.compilation import configure_compilation
from hgr_lightning.training.losses import compute_edge_targets
from hgr_lightning.training.modules import MODULE_BY_KIND, SNetModule, StepSchedule
from tests.helpers import (
    TINY_SNET,
    build_smoke_overrides,
    create_figure_batch,
    create_tiny_model,
    load_run_settings,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NETWORKS = [("snet", {}), ("rnet", {}), ("rnet", {"encoder": "test_vit", "nodes": "parts", "frozen": True})]


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def fit_steps(model, steps, accumulation_steps, compiled=False, precision="32-true", **options):
    """Train the range `steps` of a four-step schedule, with a validation after each step."""
    recipe = load_run_settings("snet.lr=0.0001").snet
    schedule = StepSchedule(4, seed=0, first_step=steps[0], optimizer_state=options.pop("optimizer_state", None))
    module = MODULE_BY_KIND[model.kind](model, recipe, schedule=schedule, **options)
    configure_compilation(module, compiled, len(steps))
    images, masks = create_figure_batch(16 * accumulation_steps)
    batches = [
        (p, m, m)[: 2 if model.kind == "snet" else 3] for p, m in zip(images.split(4), masks.split(4), strict=True)
    ]
    val = [([tensor[:1] for tensor in batches[0][:-1]], masks[:1], torch.tensor(True))]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=accumulation_steps,
        val_check_interval=accumulation_steps,
        precision=precision,
        **quiet,
    )
    trainer.fit(
        module,
        DataLoader(batches[steps[0] * accumulation_steps : steps.kill_processes * accumulation_steps], None),
        DataLoader(val, None),
    )
    return trainer.optimizers[0].state_dict()


def assert_same_training_updates(start, eager, other, tolerance=0.01):
    for tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers):
        before, expected, found = (flatten_tensors(tensors(model.network)) for model in (start, eager, other))
        assert (found - expected).norm() < tolerance * (expected - before).norm()


@pytest.mark.parametrize(("kind", "architecture"), NETWORKS)
def test_compiled_graph_matches_eager_mode(kind, architecture, monkeypatch):
    # Compiled code otherwise uses other random numbers for dropout.
    monkeypatch.setattr("torch._inductor.config.fallback_random", True)
    start, eager, compiled = (create_tiny_model(kind, **architecture) for _ in range(3))
    fit_steps(eager, range(4), 1)
    fit_steps(compiled, range(4), 1, compiled=True, use_cuda_graph=True)
    assert_same_training_updates(start, eager, compiled)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
@pytest.mark.parametrize(("kind", "architecture"), NETWORKS)
def test_resumed_graph_matches_uninterrupted_eager_mode(kind, architecture, accumulation_steps):
    start, eager, captured = (create_tiny_model(kind, **architecture) for _ in range(3))
    fit_steps(eager, range(4), accumulation_steps)
    state = fit_steps(captured, range(2), accumulation_steps, use_cuda_graph=True)
    fit_steps(captured, range(2, 4), accumulation_steps, use_cuda_graph=True, optimizer_state=state)
    assert_same_training_updates(start, eager, captured)


def test_step_matches_reference_loss_and_gradients():
    model, eager = create_tiny_model(), create_tiny_model().network.train().cuda()
    module = SNetModule(model, load_run_settings().snet).cuda()
    eager.dropout.p = model.network.dropout.p = 0
    images, masks = (tensor.cuda() for tensor in create_figure_batch(4))
    output = run_reference_network(eager, eager.normalize(images).contiguous())
    expected = compute_reference_loss(output, masks.long(), compute_edge_targets(masks).long())
    loss = module.compute_total_loss((images, masks))["loss"]
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=0)
    (loss + expected).backward()
    actual, reference = (
        flatten_tensors(weight.grad for weight in network.parameters()) for network in (model.network, eager)
    )
    assert (actual - reference).norm() < 0.01 * reference.norm()


def test_float16_graph_scales_loss_like_eager_mode(monkeypatch):
    # This initial scale does not overflow, so none of the four steps is skipped.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=8.0, growth_interval=1))
    start, eager, captured = (create_tiny_model() for _ in range(3))
    fit_steps(eager, range(4), 1, precision="16-mixed")
    fit_steps(captured, range(4), 1, precision="16-mixed", use_cuda_graph=True)
    assert_same_training_updates(start, eager, captured, tolerance=0.1)


def test_graph_on_two_ranks_matches_distributed_data_parallel(data_directory, tmp_path):
    overrides = ["phase=snet", "snet.lr=0.0001", "snet.batch_size=4", "trainer.accumulate=2", "trainer.workers=0"]
    overrides += [
        "trainer.accelerator=gpu",
        "trainer.devices=2",
        "trainer.backend=gloo",
        "trainer.sync_batchnorm=false",
    ]
    models = []
    for use_graph in (False, True):
        run_experiment(
            *build_smoke_overrides(
                data_directory, tmp_path / str(use_graph), *overrides, f"trainer.cuda_graph={use_graph}"
            )
        )
        models.append(load_model(tmp_path / str(use_graph) / "model", "snet"))
    torch.manual_seed(0)
    assert_same_training_updates(create_model("snet", TINY_SNET, LIP, (64, 64)), *models, tolerance=0.1)


@pytest.mark.parametrize("options", [{}, {"flip": True, "scales": [1, 1.5]}])
def test_parser_masks_match_cpu(model_directory, options):
    images = [draw_figure(5, index).image for index in range(19)]
    cpu_parser, gpu_parser = (
        Parser.from_pretrained(
            model_directory, device=device, precision="float32", batch_size=2, cuda_graph=True, **options
        )
        for device in ("cpu", "cuda")
    )
    expected = np.stack(cpu_parser(images))
    assert len(np.unique(expected)) > 1 and (np.stack(gpu_parser(images)) != expected).mean() < 1e-3
    with ThreadPoolExecutor(4) as pool:
        assert (np.stack(list(pool.map(gpu_parser, images))) != expected).mean() < 1e-3


@pytest.mark.parametrize("architecture", [architecture for kind, architecture in NETWORKS if kind == "rnet"])
def test_rectifier_masks_match_cpu(architecture):
    figures = [draw_figure(5, index) for index in range(8)]
    masks = []
    for device in ("cpu", "cuda"):
        rectifier = Rectifier(
            create_tiny_model("rnet", **architecture), device=device, precision="float32", cuda_graph=True
        )
        masks.append(np.stack([rectifier(figure.image, figure.mask) for figure in figures]))
    assert (masks[0] != masks[1]).mean() < 1e-3


@pytest.mark.parametrize(
    ("experiment", "precision"), [("lip_semi", "float16"), ("ccp_semi", "float16"), ("ccp_semi_cpu", "bf16")]
)
def test_every_phase_runs_in_mixed_precision(data_directory, tmp_path, experiment, precision):
    options = (
        "trainer.accelerator=gpu",
        f"trainer.precision={precision}",
        "trainer.workers=2",
        "rnet.encoder=test_vit",
    )
    metrics = run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", *options, experiment=experiment))
    assert all(0 <= metrics[phase]["miou"] <= 100 for phase in ("snet", "rnet", "retrain"))
