import json

import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file

from hgr_lightning import Parser, UserError
from hgr_lightning.inference.onnx_export import export_onnx
from hgr_lightning.models.encoders import build_encoder
from hgr_lightning.models.folding import fold_batch_norm
from hgr_lightning.models.serialization import load_model
from hgr_lightning.models.timm_models import resolve_encoder
from hgr_lightning.training.modules import MODULE_BY_KIND
from hgr_lightning.training.optimizer import build_optimizer
from tests.helpers import create_figure_batch, create_tiny_model, load_run_settings

# Hub repositories of small members of the families that timm has no test model for.
HUB_CONFIGS = {
    "someone/swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 16, "depths": [1, 2, 1, 1], "num_heads": [1] * 4}),
    "someone/dinov3": ("vit_small_patch16_dinov3", {"embed_dim": 32, "depth": 4, "num_heads": 2}),
    "someone/convnext": ("test_convnext", {}),
}
FAMILIES = ["test_convnext", "hf-hub:someone/swin", "hrnet_w18_small", "mobilenetv4_conv_small_035"]
FAMILIES += ["test_efficientnet", "hf-hub:someone/dinov3"]


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    def download_file(repo_id, filename, **_):
        architecture, options = HUB_CONFIGS[repo_id]
        if filename == "config.json":
            config = {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "num_classes": 1000, "classifier": "head.fc"}
            config = {"architecture": architecture, "model_args": options, "pretrained_cfg": config}
            (tmp_path / filename).write_text(json.dumps(config))
        else:
            save_file(timm.create_model(architecture, **options).state_dict(), tmp_path / filename)
        return str(tmp_path / filename)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download_file)


@pytest.mark.parametrize("kind", ["snet", "rnet"])
@pytest.mark.parametrize("encoder", FAMILIES)
def test_family_trains_reloads_folds_and_exports(tmp_path, monkeypatch, kind, encoder):
    model = create_tiny_model(kind, size=(70, 45), encoder=encoder)
    module = MODULE_BY_KIND[kind](model, load_run_settings("snet.lr=0.0001").snet)
    images, masks = create_figure_batch(4, model.size)
    inputs = (images, masks)[: 1 if kind == "snet" else 2]
    module.compute_total_loss([*inputs, masks])["loss"].backward()
    assert [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None] == []
    build_optimizer(model.network, module.recipe).step()
    with torch.no_grad():
        expected = model.network.eval()(*inputs)
    assert expected.shape[2] in (16, 18) and expected.std() > 0

    model.save(tmp_path / "model")
    monkeypatch.delattr("timm.models._hub.hf_hub_download")
    reloaded = load_model(tmp_path / "model", kind).network.requires_grad_(False)
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(reloaded(*inputs), expected, atol=tolerance, rtol=0)
    fold_batch_norm(reloaded)
    torch.testing.assert_close(reloaded(*inputs), expected, atol=tolerance, rtol=0)
    if kind == "snet":
        export_onnx(load_model(tmp_path / "model", kind), tmp_path / "model.onnx")
        (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"photos": images.numpy()})
        mask = Parser.from_pretrained(tmp_path / "model", precision="float32")(images[0].numpy())
        assert (logits[0].argmax(0) != mask).mean() < 0.01


@pytest.mark.parametrize("encoder", ["test_nfnet", "test_maxvit", "resnetv2_18", "test_vit_relpos"])
def test_folding_preserves_preactivation_standardized_and_fixed_size_encoders(encoder):
    network, images = create_tiny_model(encoder=encoder).network.requires_grad_(False), create_figure_batch(2)[0]
    expected = network(images)
    fold_batch_norm(network)
    torch.testing.assert_close(network(images), expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def test_file_weights_and_sync_batchnorm_conversion_preserve_features(tmp_path):
    source, pixels = timm.create_model("test_efficientnet").eval(), torch.randn(1, 3, 64, 64)
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    encoder = build_encoder(
        resolve_encoder("test_efficientnet", str(tmp_path / "weights.safetensors")), extra_channels=2
    )
    encoder = torch.nn.SyncBatchNorm.convert_sync_batchnorm(encoder).eval()
    expected = source.forward_intermediates(pixels, indices=4, intermediates_only=True)
    torch.testing.assert_close(encoder(torch.cat([pixels, torch.randn(1, 2, 64, 64)], 1)), expected)
    with pytest.raises(UserError, match="does not hold timm's weights"):
        build_encoder(resolve_encoder("test_convnext", str(tmp_path / "weights.safetensors")))


def test_hub_encoder_has_its_own_weights_and_normalization(tmp_path):
    spec = resolve_encoder("hf-hub:someone/convnext", pretrained=True)
    stem = next(build_encoder(spec).backbone.parameters())
    assert spec.statistics.mean == (0.1, 0.2, 0.3)
    assert torch.equal(stem, timm.models.load_state_dict(str(tmp_path / "model.safetensors"))["stem.0.weight"])


def test_saved_config_cannot_name_weights_or_hub_repository(tmp_path):
    create_tiny_model().save(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    hub_architecture = config["architecture"] | {"encoder": "hf-hub:someone/convnext"}
    for change in ({"encoder_options": {"checkpoint_path": "a.pth"}}, {"architecture": hub_architecture}):
        (tmp_path / "model/config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=r"checkpoint_path|is not a timm model"):
            load_model(tmp_path / "model", "snet")


@pytest.mark.parametrize(
    ("name", "message"), [("resnet_1000", "not a timm model"), ("resnet18.typo", "unknown pretrained tag")]
)
def test_unknown_encoder_is_named(name, message):
    with pytest.raises(UserError, match=message):
        resolve_encoder(name)
