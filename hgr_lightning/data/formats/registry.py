"""Selection of the reader for `data.name`."""

from pathlib import Path

from PIL import Image

from hgr_lightning.config.settings import DataSettings
from hgr_lightning.data.catalog import Catalog, MaskReader, Sample
from hgr_lightning.data.formats.atr import read_atr
from hgr_lightning.data.formats.directory import read_directory
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.data.formats.lip import read_lip
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.imaging.masks import write_mask
from hgr_lightning.utils.code_digest import compute_code_digest
from hgr_lightning.utils.files import create_lock, write_atomically

FIGURE_SEEDS = {"train": 0, "val": 1}


def _generate_figures(directory: Path, split: str, count: int) -> list[Sample]:
    samples = []
    directory.mkdir(parents=True, exist_ok=True)
    with create_lock(directory / ".lock"):
        for index in range(count):
            name = f"{split}_{index:05}"
            image, mask = directory / "images" / f"{name}.png", directory / "masks" / f"{name}.png"
            if not mask.exists():
                figure = draw_figure(FIGURE_SEEDS[split], index)
                with write_atomically(image) as temporary_path:
                    Image.fromarray(figure.image).save(temporary_path, "PNG", compress_level=1)
                write_mask(mask, figure.mask, LIP)
            samples.append(Sample(name, str(image), str(mask)))
    return samples


def read_catalog(settings: DataSettings, cache_directory: Path) -> Catalog:
    """Read the data set that `settings` names. Generated figures are written below `cache_directory`."""
    if settings.name == "figures":
        if settings.root:
            raise UserError(f"data.root={settings.root} is set without a data set. Add +experiment=NAME, or data=NAME.")
        directory = cache_directory.absolute() / f"figures-{compute_code_digest('figures')}"
        train, val = (
            _generate_figures(directory, "train", settings.train_count or 0),
            _generate_figures(directory, "val", settings.val_count or 0),
        )
        reader = MaskReader.for_benchmark(LIP, [])
        return Catalog(reader, train, val, notes=["These are synthetic figures, not real images."])
    if settings.root and not settings.root.is_dir():
        raise UserError(f"data.root={settings.root} is not a directory.")
    root = settings.root.absolute() if settings.root else None
    if settings.name == "ccp":
        from hgr_lightning.data.formats.ccp import download_ccp, read_ccp  # SciPy is slow to import.

        return read_ccp(root or download_ccp(str(settings.url)))
    if root is None:
        raise UserError(f"data={settings.name} requires data.root=DIRECTORY.")
    if settings.name == "folder":
        return read_directory(root)
    return read_lip(root) if settings.name == "lip" else read_atr(root)
