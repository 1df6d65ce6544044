"""The job's settings: a YAML file, then KEY=VALUE overrides, checked as a whole."""

import difflib
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import LIST_KEYS, Config
from fsdp_dp.job.text import read_small

# An override of either key of a pair replaces the file's choice.
_RIVALS = (
    ("privacy.target_epsilon", "privacy.noise_multiplier"),
    ("train.steps", "train.epochs"),
    ("data.labels", "data.classes"),
    ("data.prompt_column", "data.prompt_template"),
)
_SHORT_KEYS = {"precision": "precision.dtype"}
_MOST_CHARACTERS, _MOST_LEVELS = 100_000, 8

Settings = TypeVar("Settings", bound=BaseModel)
Value = str | list[str] | None


def shipped_configs() -> dict[str, Path]:
    """Return the configs that come with the package, by name."""
    here = Path(__file__).parent
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Return the config in the file, or of the name, `source`, with `overrides` applied."""
    path = Path(source) if Path(source).is_file() else shipped_configs().get(source)
    if path is None:
        names = ", ".join(shipped_configs())
        raise JobError(f"no config file {source}; give a YAML file, or one of: {names}")
    settings = _parse(path)
    given = _parse_overrides(overrides)
    for pair in _RIVALS:
        if not given.keys().isdisjoint(pair):
            settings = {key: value for key, value in settings.items() if key not in pair}
    try:
        return Config.model_validate(_nest(settings | given))
    except ValidationError as error:
        raise JobError("; ".join(_explain(problem) for problem in error.errors())) from None


def from_flags(kind: type[Settings], flags: dict[str, Any]) -> Settings:
    """Return the settings of a command that takes no config."""
    given = {key: flags[key] for key in kind.model_fields if flags[key] is not None}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem: Any = error.errors()[0]
        flag = [f"--{key}".replace("_", "-") for key in problem["loc"]]
        raise JobError(_explain(problem | {"loc": flag})) from None


def flattened(config: Config) -> dict[str, Any]:
    """Return every value by its dotted key."""
    return {key: operator.attrgetter(key)(config) for key in config_keys()}


def default_of(key: str) -> Any:
    section: Any = Config
    *path, name = key.split(".")
    for part in path:
        section = section.model_fields[part].annotation
    return section.model_fields[name].default


def resolved(config: Config) -> str:
    """Return the config with all its defaults, as a file that loads again. It holds no seed."""
    settings = config.model_dump(exclude={"seed", "output_dir"})
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from config_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _parse(path: Path) -> dict[str, Value]:
    """Return the file's values by dotted key, as text: YAML would misread `on` or `007`."""
    text, depth = read_small(path, _MOST_CHARACTERS), 0
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MOST_LEVELS:
                location = f"{path}, line {getattr(event.start_mark, 'line', 0) + 1}"
                raise JobError(
                    f"{location}: a config may be nested {_MOST_LEVELS} levels deep at most"
                )
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise JobError(f"{location}: not valid YAML ({getattr(error, 'problem', error)})") from None
    if not isinstance(root, yaml.MappingNode):
        raise JobError(f"{path} must hold `key: value` lines, as configs/quickstart.yaml does")
    settings: dict[str, Value] = {}

    def read(mapping: yaml.MappingNode, prefix: str) -> None:
        for name, node in mapping.value:
            location = f"{path}, line {name.start_mark.line + 1}: "
            if not isinstance(name, yaml.ScalarNode):  # whose aliases could spell out to gigabytes
                raise JobError(f"{location}a key must be a name, and not a list or a mapping")
            key = f"{prefix}{name.value}"
            if isinstance(node, yaml.ScalarNode):
                key = _SHORT_KEYS.get(key, key)
            is_section = any(known.startswith(f"{key}.") for known in config_keys())
            if is_section and isinstance(node, yaml.MappingNode):
                read(node, f"{key}.")
            elif not (is_section and node.tag.endswith(":null")):
                _require_known(key, location)
                if key in settings:
                    raise JobError(f"{location}{key} is set twice; keep one")
                settings[key] = _value(node, key, location)

    read(root, "")
    return settings


def _value(node: yaml.Node, key: str, location: str) -> Value:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if key not in LIST_KEYS:
        raise JobError(f"{location}{key} takes a single value")
    if not all(isinstance(entry, yaml.ScalarNode) for entry in node.value):
        raise JobError(f"{location}{key} takes a list of names")
    return [entry.value for entry in node.value]


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Value]:
    given: dict[str, Value] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise JobError(
                f"an override must be KEY=VALUE, such as train.steps=50, got {override!r}"
            )
        key = _SHORT_KEYS.get(key, key)
        _require_known(key, "")
        given[key] = None if value == "null" else value
    return given


def _require_known(key: str, location: str) -> None:
    keys = list(config_keys())
    if key in keys:
        return
    if inside := [known for known in keys if known.startswith(f"{key}.")]:
        raise JobError(f"{location}{key} is a section; set one of {', '.join(inside)}")
    close = [known for known in keys if known.endswith(f".{key.rpartition('.')[2]}")]
    names = {known.rpartition(".")[2]: known for known in keys}
    close = close or difflib.get_close_matches(key, keys, n=1)
    close = close or [names[n] for n in difflib.get_close_matches(key.rpartition(".")[2], names, 1)]
    hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"
    raise JobError(f"{location}unknown config key {key}; {hint}")


def _nest(settings: dict[str, Value]) -> dict[str, Any]:
    """Return the sections. Null stands for a key's default."""
    nested: dict[str, Any] = {key.split(".")[0]: {} for key in config_keys() if "." in key}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if value is not None:
            (nested[section] if section else nested)[name] = value
    return nested


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is missing; set it in the config, or add {key}=... to the command"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key} {problem['msg'].removeprefix('Input ')}, got {problem['input']!r}"
