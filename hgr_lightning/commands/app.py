"""The Hydra setup, settings validation and error handling that all commands share."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hgr_lightning.config.defaults import CONFIG_DIRECTORY, validate_settings
from hgr_lightning.config.settings import RunSettings, Settings
from hgr_lightning.errors import UserError, format_error, raise_if_errors
from hgr_lightning.utils.progress import configure_logging
from hgr_lightning.utils.threads import limit_openmp_spinning

PATH_KEYS = frozenset({"output", "input", "model", "masks", "predictions", "data.root", "snet.init"})
WEIGHT_KEYS = frozenset({"snet.pretrained", "rnet.pretrained"})


def _resolve_gpu_or_cpu(on_gpu: Any, on_cpu: Any, *, _root_: DictConfig) -> Any:
    return on_cpu if _root_.sized_for == "cpu" else on_gpu


def _resolve_max_devices(*, _root_: DictConfig) -> int:
    """Return the largest `trainer.devices` of a sweep. submitit requests the same resources for all of its jobs."""
    from hydra.core.override_parser.overrides_parser import OverridesParser

    swept = [f"{key}={value}" for key, value in (_root_.hydra.sweeper.get("params") or {}).items()]
    values = [str(_root_.trainer.devices)]
    for override in OverridesParser.create().parse_overrides([*swept, *_root_.hydra.overrides.task]):
        if override.key_or_group == "trainer.devices" and override.is_sweep_override():
            values = list(override.sweep_string_iterator())
    if not all(value.isdecimal() for value in values):
        raise SystemExit(
            f"Error: trainer.devices={','.join(values)} does not say how many GPUs to request. "
            "Pass a number, or set hydra.launcher.gpus_per_node."
        )
    return max(map(int, values))


OmegaConf.register_new_resolver("gpu_or_cpu", _resolve_gpu_or_cpu, replace=True)
OmegaConf.register_new_resolver("max_devices", _resolve_max_devices, replace=True)


def normalize_overrides(arguments: list[str]) -> list[str]:
    """Quote paths, which can contain characters that Hydra's grammar rejects, and move `+debug` last."""
    is_sweep = "-m" in arguments or "--multirun" in arguments

    def quote_path(argument: str) -> str:
        key, _, value = argument.partition("=")
        is_plain = value.lower() in ("", "null", "true", "false") or value[0] in "'\"" or "${" in value
        if key not in PATH_KEYS | WEIGHT_KEYS or is_plain or (is_sweep and "," in value):
            return argument
        from hydra.core.override_parser.types import Quote, QuotedString

        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"

    # Hydra merges added groups in command-line order, and `+debug` must override the experiment.
    group_indices = [i for i, argument in enumerate(arguments) if argument.startswith(("+debug=", "+experiment="))]
    groups = sorted((arguments[i] for i in group_indices), key=lambda argument: argument.startswith("+debug="))
    moved = dict(zip(group_indices, groups, strict=True))
    return [moved.get(index, quote_path(argument)) for index, argument in enumerate(arguments)]


def compose_config(config_name: str, *overrides: str) -> DictConfig:
    """Compose a command's configuration in the current process."""
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return hydra.compose(config_name, normalize_overrides(list(overrides)))


def validate_config[SettingsType: Settings](config: DictConfig, settings_class: type[SettingsType]) -> SettingsType:
    """Resolve and validate a composed configuration."""
    try:
        missing = [f"{key}=..." for key in sorted(OmegaConf.missing_keys(config))]
        raise_if_errors("These settings have no default. Pass them on the command line:", missing)
        return validate_settings(OmegaConf.to_container(config, resolve=True), settings_class)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def validate_run_config(config: DictConfig) -> RunSettings:
    # Validated before the device is queried, so that a configuration error does not import torch.
    settings = validate_config(config, RunSettings)
    if settings.sized_for != "auto":
        return settings
    from hgr_lightning.utils.hardware import choose_device

    config.sized_for = "cpu" if choose_device(settings.trainer.accelerator).type == "cpu" else "gpu"
    return validate_config(config, RunSettings)


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    print(f"\nStopped by {signal.Signals(number).name}. Run the same command again to resume.", file=sys.stderr)
    raise SystemExit(128 + number)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Run a command's body with logging, and turn a UserError or OSError into a message and exit status 1."""
    configure_logging()
    try:
        yield
    except (UserError, OSError) as error:
        raise SystemExit(f"Error: {format_error(error)}") from None


def run_hydra_app(config_name: str, task: Callable[[DictConfig], Any]) -> None:
    limit_openmp_spinning()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit_on_signal)
    # Escape the characters of a class name that the terminal's encoding lacks, instead of raising.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.argv[1:] = normalize_overrides(sys.argv[1:])
    # Since Python 3.14, argparse rejects a help text that is not a string, and Hydra 1.3 passes one.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    hydra.main(config_path=str(CONFIG_DIRECTORY), config_name=config_name, version_base="1.3")(task)()
