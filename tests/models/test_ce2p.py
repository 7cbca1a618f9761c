import copy
import json
import runpy
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

from experiments.reference import compute_reference_loss, run_reference_network
from hgr_lightning import UserError, export, predict
from hgr_lightning.config.settings import RNetArchitecture, SNetArchitecture
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.models.encoders import build_encoder
from hgr_lightning.models.folding import fold_batch_norm
from hgr_lightning.models.layers import average_pool, upsample, upsample_with_matmul
from hgr_lightning.models.serialization import create_model, load_model, remap_classes
from hgr_lightning.models.timm_models import resolve_encoder
from hgr_lightning.training.losses import compute_edge_targets
from hgr_lightning.training.modules import MODULE_BY_KIND, SNetModule
from hgr_lightning.training.optimizer import build_optimizer
from tests.helpers import (
    call_command,
    create_figure_batch,
    create_tiny_model,
    load_image,
    load_run_settings,
    save_image,
)
from tests.inference.test_export import run_documented_onnx_recipe


@pytest.mark.parametrize("kind", ["snet", "rnet"])
def test_full_size_networks_of_lip_semi_take_training_step(kind):
    settings = getattr(load_run_settings("+experiment=lip_semi"), kind)
    architecture = settings.select_fields(SNetArchitecture if kind == "snet" else RNetArchitecture)
    model = create_model(kind, architecture, LIP, settings.size)
    assert settings.size == (384, 384)
    if kind == "snet":
        assert sum(parameter.numel() for parameter in model.network.parameters()) == 66_723_928
    module = MODULE_BY_KIND[kind](model, settings)
    optimizer = build_optimizer(module.network, module.recipe)
    images, masks = create_figure_batch(2, settings.size)
    batch = (images, masks) if kind == "snet" else (images, masks, masks)
    loss = module.compute_total_loss(batch)["loss"]
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        assert module.compute_total_loss(batch)["loss"] < loss


def test_schp_checkpoint_gives_schps_logits_and_same_masks_through_onnx(reference_data, tmp_path):
    checkpoint = tmp_path / "exp-schp-lip.pth"
    torch.save(runpy.run_path(str(reference_data / "schp/stand_in.py"))["checkpoint"](), checkpoint)
    expected = np.load(reference_data / "schp/expected.npz")
    model = load_model(checkpoint, "snet")
    assert (model.labels, model.size) == (LIP, (473, 473))
    with torch.no_grad():
        output = model.network.forward_all_heads(torch.from_numpy(expected["rgb"])[None])
    for head in ("parsing", "fused", "edge"):
        assert np.abs(getattr(output, head)[0].numpy() - expected[head]).max() < 1e-3

    image = load_image(reference_data / "data/atr/humanparsing/JPEGImages/sample_1.jpg")
    path = save_image(tmp_path / "photo.png", image)
    call_command(predict, f"model={checkpoint}", f"input={path}", f"output={tmp_path}/masks", "precision=float32")
    call_command(export, f"model={checkpoint}", f"output={tmp_path}/model.onnx")
    from_onnx = run_documented_onnx_recipe(onnxruntime.InferenceSession(tmp_path / "model.onnx"), image)
    assert len(np.unique(from_onnx)) > 1
    assert (from_onnx != load_image(tmp_path / "masks/photo.png")).mean() < 1e-4


@pytest.mark.parametrize("size", [(64, 48), (97, 129)])
def test_optimized_network_matches_reference_logits_loss_and_gradients(size):
    model = create_tiny_model(size=size)
    plain = copy.deepcopy(model.network).train()
    module = SNetModule(model, load_run_settings().snet)
    plain.dropout.p = model.network.dropout.p = 0
    images, masks = create_figure_batch(4, size)
    masks[:, :5] = 255
    expected = run_reference_network(plain, plain.normalize(images).contiguous())
    torch.testing.assert_close(model.network.forward_all_heads(images), expected, atol=2e-3, rtol=0)

    loss = module.compute_total_loss((images, masks))["loss"]
    expected_loss = compute_reference_loss(expected, masks.long(), compute_edge_targets(masks).long())
    torch.testing.assert_close(loss, expected_loss, atol=1e-4, rtol=0)
    loss.backward()
    expected_loss.backward()
    actual, reference = (torch.cat([p.grad.flatten() for p in net.parameters()]) for net in (model.network, plain))
    assert (actual - reference).norm() < 0.01 * reference.norm()


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("snet", {}),
        ("snet", {"encoder": "test_vit"}),
        ("rnet", {}),
        ("rnet", {"encoder": "test_vit", "nodes": "parts"}),
    ],
)
def test_step_never_synchronizes_with_host(kind, architecture, monkeypatch):
    """Meta tensors have no values and cannot mix with CPU tensors, so a host sync or a device mismatch raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    model, recipe = create_tiny_model(kind, **architecture), load_run_settings("+experiment=demo").snet
    module = MODULE_BY_KIND[kind](model, recipe).to("meta")
    images, masks = (tensor.to("meta") for tensor in create_figure_batch(2))
    module.compute_total_loss((images, masks) if kind == "snet" else (images, masks, masks))["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in module.parameters())


@pytest.mark.parametrize("kind", ["snet", "rnet"])
def test_losses_compile_as_one_graph(kind):
    module = MODULE_BY_KIND[kind](create_tiny_model(kind), load_run_settings().snet).eval()
    images, masks = create_figure_batch(2)
    batch = [images] if kind == "snet" else [images, masks], masks
    compiled = torch.compile(module.compute_losses, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(*batch), module.compute_losses(*batch))


def test_matmul_upsampling_matches_bilinear():
    features = torch.randn(2, 5, 4, 7).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(upsample_with_matmul(features, (15, 22)), upsample(features, (15, 22)))


@pytest.mark.parametrize("grid", [1, 2, 3, 6, 24])
def test_pooling_is_adaptive_average_pooling(grid):
    features = torch.randn(2, 5, 9, 31)
    torch.testing.assert_close(average_pool(features, grid), functional.adaptive_avg_pool2d(features, grid))


@pytest.mark.parametrize("kind", ["snet", "rnet"])
@pytest.mark.parametrize("encoder", ["test_resnet", "resnet10t", "test_vit"])
def test_every_network_reloads_folds_and_trains_on_one_image_of_any_size(kind, encoder, tmp_path):
    model = create_tiny_model(kind, size=(70, 45), encoder=encoder)
    inputs = create_figure_batch(1, model.size)[: 1 if kind == "snet" else 2]
    logits = model.network(*inputs)
    assert logits.shape == (1, 20, 18, 12)
    model.save(tmp_path)
    reloaded = load_model(tmp_path, kind).network
    assert torch.equal(reloaded(*inputs), logits)
    fold_batch_norm(reloaded)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in reloaded.modules())
    torch.testing.assert_close(reloaded(*inputs), logits, atol=1e-2, rtol=1e-3)
    model.network.train()(*inputs).sum().backward()


def test_dinov2_takes_sizes_that_are_no_multiple_of_its_patch():
    stages = build_encoder(resolve_encoder("vit_small_patch14_dinov2.lvd142m"))(torch.zeros(1, 3, 96, 64))
    assert [tuple(stage.shape[1:]) for stage in stages] == [(48, 24, 16), *[(384, 7, 5)] * 3]


def test_download_error_names_file_setting(monkeypatch):
    def raise_network_error(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_network_error)
    with pytest.raises(UserError, match=r"(?s)no network.*snet\.pretrained=FILE.*pretrained=false"):
        build_encoder(resolve_encoder("resnet18.a1_in1k", pretrained=True))


def test_encoder_weights_load_from_file_and_extra_channels_leave_them_intact(tmp_path):
    source = timm.create_model("resnet10t")
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    encoder = build_encoder(
        resolve_encoder("resnet10t", pretrained=str(tmp_path / "model.safetensors")), extra_channels=5
    )
    assert torch.equal(encoder.backbone.conv1[0].weight[:, :3], source.conv1[0].weight)
    assert not encoder.backbone.conv1[0].weight[:, 3:].any()
    with pytest.raises(UserError, match="does not hold timm's weights for resnet18"):
        build_encoder(resolve_encoder("resnet18", pretrained=str(tmp_path / "model.safetensors")))


@pytest.mark.parametrize(
    ("source", "target", "message"), [("resnet18", "resnet34", "lacks"), ("resnet34", "resnet18", "unexpected")]
)
def test_weights_file_of_another_depth_is_rejected(tmp_path, source, target, message):
    save_file(timm.create_model(source).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        build_encoder(resolve_encoder(target, pretrained=str(tmp_path / "model.safetensors")))


def test_normalization_follows_encoder_and_then_saved_config(tmp_path):
    def normalize_white(model):
        return model.network.normalize(torch.full((1, 1, 1, 3), 255)).flatten().tolist()

    model = create_tiny_model(encoder="vit_tiny_patch16_224.augreg_in21k")
    assert normalize_white(model) == pytest.approx([1, 1, 1])
    model.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["preprocessing"] |= {"mean": [0, 0, 0], "std": [0.25, 0.5, 1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load_model(tmp_path, "snet")
    assert normalize_white(loaded) == normalize_white(remap_classes(loaded, loaded.labels, loaded.size)) == [4, 2, 1]
