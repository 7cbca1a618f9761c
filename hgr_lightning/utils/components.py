"""User-defined components, which the configuration names by `_target_`."""

import pkgutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from hgr_lightning.errors import UserError


def resolve_target(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"_target_={target} cannot be imported ({error}). Expected package.module.Name.") from None


def iter_targets(config: Any) -> Iterator[str]:
    """Yield every `_target_` in a nested configuration."""
    if isinstance(config, dict):
        if "_target_" in config:
            yield config["_target_"]
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from iter_targets(item)


def instantiate(config: Any, phase: str) -> Any:
    """Build a component as Hydra would, from `_target_`, `_args_`, `_partial_` and nested components.

    "{phase}" in a string is replaced with `phase`.
    """
    if isinstance(config, str):
        return config.replace("{phase}", phase)
    if isinstance(config, list):
        return [instantiate(item, phase) for item in config]
    if not isinstance(config, dict):
        return config
    arguments = {key: instantiate(value, phase) for key, value in config.items()}
    if (target := arguments.pop("_target_", None)) is None:
        return arguments
    is_partial, positional = arguments.pop("_partial_", False), arguments.pop("_args_", ())
    factory = partial(resolve_target(target), *positional, **arguments)
    try:
        return factory if is_partial else factory()
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"_target_={target} cannot be created: {error}") from None
