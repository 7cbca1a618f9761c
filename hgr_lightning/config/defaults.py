"""The default settings in conf/, for the Python classes that are used without Hydra."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hgr_lightning.config.settings import DataSettings, RNetSettings, Settings, SNetSettings
from hgr_lightning.errors import UserError, format_error_list

# A wheel has conf/ inside the package, and a checkout has it beside the package.
_PACKAGE = Path(__file__).parents[1]
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def validate_settings[SettingsType: Settings](values: Any, settings_class: type[SettingsType]) -> SettingsType:
    """Validate `values`, and raise one UserError that names every invalid setting."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        errors = []
        for detail in error.errors():
            # For a union, pydantic appends the name of the alternative that it tried to the key.
            key = ".".join(part for part in detail["loc"] if isinstance(part, str) and part.isidentifier())
            value = "" if isinstance(detail["input"], dict) else f"={detail['input']}"
            cause = "there is no such setting" if detail["type"] == "extra_forbidden" else detail["msg"]
            errors.append(f"{key}{value}: {cause}")
        raise UserError(format_error_list("Invalid settings:", errors)) from None


def _load_option(group: str, name: str) -> Any:
    from omegaconf import OmegaConf

    options = sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
    if name not in options:
        raise UserError(f"Unknown {group} {name!r}. Expected one of {', '.join(options)}.")
    config: Any = OmegaConf.load(CONFIG_DIRECTORY / group / f"{name}.yaml")
    config.pop("defaults", None)
    return config


def _resolve_section(section: str, base_configs: list[Any]) -> Any:
    from omegaconf import OmegaConf

    config: Any = OmegaConf.merge({section: OmegaConf.merge(*base_configs)}, _load_option("", "run"))
    return OmegaConf.to_container(config[section], resolve=True)


def load_network_settings(kind: str, recipe: str = "paper", **overrides: Any) -> SNetSettings | RNetSettings:
    """Return the settings of "snet" or "rnet" under a recipe of conf/recipe."""
    values = _resolve_section(kind, [_load_option("recipe", "paper"), _load_option("recipe", recipe)]) | overrides
    return validate_settings(values, SNetSettings) if kind == "snet" else validate_settings(values, RNetSettings)


def load_data_settings(name: str, **overrides: Any) -> DataSettings:
    """Return the settings of a data set of conf/data."""
    values = _resolve_section("data", [_load_option("shared", "data"), _load_option("data", name)])
    return validate_settings(values | overrides, DataSettings)
