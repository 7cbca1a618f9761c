import copy

import numpy as np
import pytest
import torch
from scipy.special import softmax

from hgr_lightning.data.statistics import count_class_adjacency
from hgr_lightning.models.feature_cache import FeatureCache
from hgr_lightning.models.graph import Adjacency
from hgr_lightning.models.gsm import GSM
from hgr_lightning.models.layers import one_hot
from hgr_lightning.models.lcm import LCM
from hgr_lightning.models.part_graphs import PartGSM
from hgr_lightning.training.modules import MODULE_BY_KIND
from hgr_lightning.training.optimizer import build_optimizer
from tests.helpers import create_figure_batch, create_tiny_model, create_training_data, load_run_settings

C, D, N, GRID, CHANNELS = 5, 6, 3, 4, 7


def export_parameters(module):
    return {name: value.detach().double().numpy() for name, value in module.named_parameters()}


def normalize_reference_adjacency(a):
    d = np.diag(a.sum(1) ** -0.5)
    return d @ a @ d


def build_reference_adjacency(edge_logits):
    return normalize_reference_adjacency(np.log1p(np.exp((edge_logits + edge_logits.T) / 2)) + np.eye(len(edge_logits)))


def pool_reference_maps(maps):
    return maps.double().numpy().reshape(len(maps), GRID, 2, GRID, 3).mean((2, 4)).reshape(len(maps), -1)


def randomize_parameters(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return module.requires_grad_(False)


def test_gsm_follows_equations():
    gsm = randomize_parameters(GSM(num_classes=C, node_size=D, n_high=N, grid=GRID))
    mask, logits = one_hot(torch.randint(C, (2, 8, 12)), C), torch.randn(2, C, 8, 12)
    result = gsm(mask, None)
    p = {name.removeprefix("hierarchy."): value for name, value in export_parameters(gsm).items()}
    for image in range(2):
        a = build_reference_adjacency(p["adjacency.edge_logits"])
        x = np.stack([pool_reference_maps(mask[image])[i] @ p["omega"][i] for i in range(C)])
        z = np.maximum(a @ x @ p["reason_low.weight"], 0)
        c_agg = softmax(a @ x @ p["aggregate.weight"], axis=1)
        a_high = normalize_reference_adjacency(c_agg.T @ a @ c_agg)
        z_high = np.maximum(a_high @ (c_agg.T @ z) @ p["reason_high.weight"], 0)
        z_g = z + softmax(a_high @ z_high @ p["decouple.weight"], axis=1).T @ z_high
        np.testing.assert_allclose(result.nodes[image], z_g, atol=1e-5)
        weighted = softmax(z_g.mean(1))[:, None, None] * softmax(logits[image].numpy(), axis=0)
        corrected = gsm.correct_logits(logits, result.nodes, mask)[image].softmax(0)
        np.testing.assert_allclose(corrected, weighted / weighted.sum(0), atol=1e-5)


def test_lcm_follows_equations():
    lcm = randomize_parameters(LCM(num_classes=C, channels=CHANNELS, node_size=D, grid=GRID, alpha=0.7))
    features, z_g, p = torch.randn(2, CHANNELS, 8, 12), torch.rand(2, C, D), export_parameters(lcm)
    for image in range(2):
        x = p["omega_1"] @ pool_reference_maps(features[image]) @ p["omega_2"]
        z = np.maximum(build_reference_adjacency(p["adjacency.edge_logits"]) @ x @ p["reason.weight"], 0)
        theta = softmax((z + 0.7 * z_g[image].numpy()).mean(1))
        gate = 1 + p["omega_1"].T @ (C * theta - 1)
        np.testing.assert_allclose(
            lcm(features, z_g, None)[0][image], gate[:, None, None] * features[image].numpy(), atol=1e-5
        )


def test_uniform_weights_change_nothing():
    lcm = LCM(num_classes=C, channels=CHANNELS, node_size=D, grid=GRID, alpha=1).requires_grad_(False)
    lcm.reason.weight.zero_()
    features, logits, equal_nodes = torch.randn(2, CHANNELS, 8, 8), torch.randn(2, C, 8, 8), torch.ones(2, C, D)
    torch.testing.assert_close(lcm(features, equal_nodes, None)[0], features)
    torch.testing.assert_close(
        GSM(num_classes=C, node_size=D, n_high=N, grid=GRID).correct_logits(logits, equal_nodes, None), logits
    )


def test_adjacency_is_initialized_from_adjacent_classes():
    adjacency_counts = count_class_adjacency(create_training_data([[0, 1, 255, 3], [0, 2, 255, 3]], num_classes=4))
    assert adjacency_counts.tolist() == [[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    graph = Adjacency(4)
    graph.initialize_from_counts(torch.tensor(adjacency_counts).float())
    a = graph().detach()
    torch.testing.assert_close(a, a.T)
    assert a[0, 0] > a[0, 1] > 10 * a[0, 3] > 0


def test_part_node_affects_only_its_pixels():
    gsm = PartGSM(num_classes=C, channels=CHANNELS, node_size=D, n_high=N)
    ids = torch.tensor([[[1, 1, 2], [255, 2, 2]]])
    mask = one_hot(ids, C)
    votes = gsm.correct_logits(torch.zeros(1, C, 2, 3), gsm(mask, torch.randn(1, CHANNELS, 2, 3)).nodes, mask)[0]
    assert torch.equal(votes[:, 0, 0], votes[:, 0, 1]) and torch.equal(votes[:, 0, 2], votes[:, 1, 1])
    assert not torch.equal(votes[:, 0, 0], votes[:, 0, 2]) and not votes[:, 1, 0].any()


def train_module(kind, steps, **architecture):
    module = MODULE_BY_KIND[kind](create_tiny_model(kind, **architecture), load_run_settings("+experiment=demo").rnet)
    optimizer = build_optimizer(module.network, module.recipe)
    images, masks = create_figure_batch(4)
    for _ in range(steps):
        optimizer.zero_grad()
        module.compute_total_loss((images, masks) if kind == "snet" else (images, masks.roll(2, 1), masks))[
            "loss"
        ].backward()
        optimizer.step()
    return module


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("snet", {}),
        ("snet", {"encoder": "test_vit"}),
        ("rnet", {"encoder": "test_vit", "frozen": True}),
        *[("rnet", {"nodes": n, "gsm": g, "lcm": c}) for n in ("channels", "parts") for g in (0, 1) for c in (0, 1)],
    ],
)
def test_gradients_reach_every_parameter(kind, architecture):
    network = train_module(kind, 2, **architecture).network
    assert [n for n, p in network.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())] == []


@pytest.mark.parametrize("nodes", ["channels", "parts"])
def test_alpha_and_high_level_branch_affect_trained_output(nodes):
    network = train_module("rnet", 40, nodes=nodes).network.eval().requires_grad_(False)
    inputs = create_figure_batch(4)
    output = network.forward_all_heads(*inputs)
    without_alpha, without_high = copy.deepcopy(network), copy.deepcopy(network)
    without_alpha.cascade.lcm.alpha = 0
    without_high.cascade.gsm.hierarchy.reason_high.weight.zero_()
    for changed in (without_alpha, without_high):
        assert (changed(*inputs) - output.logits).abs().max() > 0.01
    high = output.graph.high_nodes
    assert (high - high.mean(1, keepdim=True)).norm() > 0.02 * high.norm(), "the high-level nodes are copies"


def test_rnet_ignores_mask_when_reads_mask_is_false():
    network, (images, masks) = create_tiny_model("rnet", reads_mask=False).network, create_figure_batch(2)
    assert torch.equal(network(images, masks), network(images, masks.flip(0)))


def test_feature_cache_preserves_logits_and_respects_size_limit(tmp_path):
    network, inputs = create_tiny_model("rnet", encoder="test_vit", frozen=True).network, create_figure_batch(3)
    plain = network(*inputs)
    network.backbone.cache = FeatureCache(tmp_path, 15e-6, is_training=True)
    first = network(*inputs)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    assert torch.equal(network(*inputs), first)
    torch.testing.assert_close(first, plain, atol=0.02, rtol=0)
    assert not network.train().backbone.encoder.backbone.training
