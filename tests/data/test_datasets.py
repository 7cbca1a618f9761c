import os
from dataclasses import replace

import numpy as np
import pytest

from hgr_lightning.config.settings import MaskNoise
from hgr_lightning.data.datasets import TrainDataset
from hgr_lightning.data.formats.directory import read_directory
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.data.loading import DistributedStepSampler
from hgr_lightning.data.mask_corruption import corrupt_mask
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.data.transforms import Augmentation, LabelAwareHorizontalFlip
from hgr_lightning.imaging.labels import LIP
from tests.helpers import load_image, save_image


def create_dataset(directory, zoom=(0.5, 1.5), color=0.5, seed=0, **options):
    catalog = read_directory(directory)
    data = TrainingData(catalog.mask_reader, catalog.train, catalog.extra if "pseudo_labels" in options else ())
    return TrainDataset(replace(data, **options), Augmentation(LIP, (144, 96), zoom, color), seed)


@pytest.mark.parametrize("name", ["0002190", "0005008"])
def test_flip_reproduces_published_mirror_images(reference_data, name):
    mask, mirrored = (load_image(reference_data / f"data/odd/mirror/{name}{end}.png") for end in ("", "_mirrored"))
    assert np.array_equal(LabelAwareHorizontalFlip(LIP, p=1)(image=np.dstack([mask] * 3), mask=mask)["mask"], mirrored)


@pytest.mark.parametrize("kind", ["input_masks", "pseudo_labels"])
def test_left_and_right_swap_in_true_predicted_and_pseudo_masks(data_directory, kind):
    sided = np.tile(np.repeat(np.uint8([15, 14]), 48), (144, 1))
    for path in (data_directory / "images").iterdir():
        save_image(path, np.dstack([sided] * 3))
        save_image(data_directory / "made" / path.name, sided)
    for path in (data_directory / "masks").iterdir():
        save_image(path, sided)
    examples = [
        create_dataset(data_directory, (1, 1), 0, **{kind: data_directory / "made"})[number] for number in range(33)
    ]
    assert {int(image[0, 0, 0]) for image, *_ in examples} == {14, 15}
    assert all(np.array_equal(mask, sided) for _, *masks in examples for mask in masks)


def test_examples_depend_only_on_index_and_seed(data_directory):
    first, second = create_dataset(data_directory), create_dataset(data_directory)
    images = [first[number][0].tobytes() for number in range(24)]
    assert images == [second[number][0].tobytes() for number in reversed(range(24))][::-1]
    assert len({*images, create_dataset(data_directory, seed=1)[0][0].tobytes()}) == 25
    epochs = [[first.get_sample_index(number) for number in range(start, start + 8)] for start in (0, 8)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(8))


def test_padding_is_ignored_and_black(data_directory):
    image, mask = create_dataset(data_directory, zoom=(0.5, 0.5))[0]
    assert (mask == 255).mean() == 0.75 and not image[mask == 255].any()


def test_labeled_share_sets_fraction_of_labeled_examples(data_directory):
    balanced = create_dataset(data_directory, pseudo_labels=data_directory, labeled_share=0.25)
    assert [balanced.get_sample_index(number) < 8 for number in range(40)] == [False, False, False, True] * 10


def test_views_repeat_images_while_masks_are_dropped_and_corrupted(data_directory):
    noisy = create_dataset(
        data_directory,
        input_masks=data_directory / "masks",
        views=2,
        noise=MaskNoise(mask_dropout=0.3, mask_errors=0.5),
    )
    examples = [noisy[number] for number in range(120)]
    assert len({image.tobytes() for image, _, _ in examples}) == 16
    blank = np.mean([(input_masks == 255).all() for _, input_masks, _ in examples])
    right = np.mean([np.array_equal(input_masks, ground_truth) for _, input_masks, ground_truth in examples])
    assert 0.2 < blank < 0.4 and 0.3 < right < 0.6


def test_corruption_changes_only_foreground():
    mask = draw_figure(0, 0).mask
    corrupted = [corrupt_mask(mask, LIP, np.random.default_rng(seed)) for seed in range(30)]
    assert all(np.array_equal(other == 0, mask == 0) for other in corrupted)
    assert any(np.array_equal(other, LIP.flip_lookup_table[mask]) for other in corrupted)


def test_sampler_shards_each_step_and_continues_in_next_epoch():
    samplers = [DistributedStepSampler(range(1, 3), 2, rank, 2) for rank in (0, 1)]
    assert list(map(list, samplers)) == [[4, 5, 8, 9], [6, 7, 10, 11]]
    samplers[0].set_epoch(1)
    assert list(samplers[0]) == [12, 13, 16, 17]


def test_figures_have_every_class_and_left_follows_view():
    figures = [draw_figure(0, index) for index in range(60)]
    assert np.unique([figure.mask for figure in figures]).tolist() == list(range(20))
    for figure in figures:
        left, right = (np.nonzero(figure.mask == LIP.names.index(f"{s}-shoe"))[1].mean() for s in ("left", "right"))
        assert (left < right) == figure.is_back_view
    assert 5 < sum(figure.is_back_view for figure in figures) < 30


def test_albumentations_update_check_is_disabled():
    assert os.environ["NO_ALBUMENTATIONS_UPDATE"] == "1"
