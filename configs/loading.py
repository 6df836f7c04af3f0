"""Fills a settings schema from flags, then `OCTAVO_*` variables, then `--config FILE`."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import yaml
from pydantic import TypeAdapter, ValidationError

from .errors import OctavoError
from .log import log
from .server import ServerSettings
from .settings import EngineSettings

PRESETS = Path(__file__).parent / "presets"
Settings = TypeVar("Settings", bound=EngineSettings)


class Given(NamedTuple):
    key: str
    value: Any
    origin: str  # what an error calls it


def load_settings(
    schema: type[Settings], flags: Mapping[str, Any], config: str | None = None, fallback_model: str | None = None
) -> Settings:
    """`flags` that are None were not given. A file written for the server also suits the other commands."""
    # Each key by its spellings: `no_speculation: true` is `speculation: false`, as with the flags.
    fields = ServerSettings.model_fields | schema.model_fields
    names = {name: name for name in fields}
    names |= {f"no_{name}": name for name, field in fields.items() if field.annotation is bool}

    variables = {key: f"OCTAVO_{key.upper()}" for key in names}
    for name in os.environ.keys() - variables.values():
        # Not an error: others set variables with this prefix too, as Kubernetes does for a service.
        if name.upper().startswith("OCTAVO_") and (near := difflib.get_close_matches(name[7:].lower(), names, 1, 0.8)):
            log.warning("%a is not a setting, and is ignored. The nearest is %s.", name, variables[near[0]])
    sources = [
        [Given("model", fallback_model, "MODEL")],
        _read_config(config) if (config := config or os.environ.get("OCTAVO_CONFIG")) else [],
        [Given(key, os.environ[name], name) for key, name in variables.items() if os.environ.get(name)],
        [Given(key, value, f"--{_dashed(key)}") for key, value in flags.items()],
    ]
    chosen: dict[str, Given] = {}
    for source in sources:
        seen: dict[str, Given] = {}
        for given in source:
            if given.key not in names:
                nearest = difflib.get_close_matches(given.key, names, n=1, cutoff=0)[0]
                raise OctavoError(f"{given.origin} is not a setting. The nearest is {_dashed(nearest)}.")
            if (earlier := seen.setdefault(names[given.key], given))[:2] != (given.key, given.value):
                raise OctavoError(f"{earlier.origin} and {given.origin} give one setting two values.")
        chosen |= {name: given for name, given in seen.items() if given.value is not None}
    chosen = {name: given for name, given in chosen.items() if name in schema.model_fields}
    if "model" not in chosen:
        raise OctavoError("Name a model: a hub name or a folder, as MODEL or as `model` in --config.")
    if (model := str(chosen["model"].value)) in _presets() and not Path(model).is_dir():
        raise OctavoError(f"{model} is a preset. Give it as --config {model}.")

    values = {}
    for name, (key, value, origin) in chosen.items():
        if is_list(fields[name].annotation):
            value = list(_split(value if isinstance(value, list | tuple) else [value]))
        if key != name:
            try:
                value = not TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise OctavoError(f"{origin} must be true or false.") from None
        values[name] = value
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"] or (name := str(first["loc"][0])) not in chosen:
            raise OctavoError(reason) from None
        shown = f" ({chosen[name].value!r})" if fields[name].repr else ""  # keys stay out of the log
        raise OctavoError(f"{chosen[name].origin}{shown} is not valid. {reason.rstrip('.')}.") from None


def is_list(annotation: Any) -> bool:
    return any(get_origin(kind) is list for kind in (annotation, *get_args(annotation)))


def _split(items: Iterable[Any]) -> Iterator[Any]:
    """A list's items may also be written with commas between."""
    for item in items:
        yield from map(str.strip, item.split(",")) if isinstance(item, str) else [item]


def _dashed(key: str) -> str:
    return key.replace("_", "-")


def _presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}


def _read_config(name: str) -> Iterator[Given]:
    presets, path = _presets(), Path(name).expanduser()
    if not path.is_file() and name in presets:
        path = presets[name]
    try:
        for token in yaml.scan(content := path.read_bytes()):  # YAML would read the key !abc as no key at all
            if isinstance(token, yaml.TagToken | yaml.AnchorToken | yaml.AliasToken):
                line = token.start_mark.line + 1
                raise OctavoError(f"Line {line} of {name} has a value that starts with !, & or *. Put it in quotes.")
        # Scalars stay text until the schema types them: YAML would read the key 0123 as the number 83.
        loader = yaml.BaseLoader(content)
        root = loader.get_single_node()
        if root is None:
            return
        if not isinstance(root, yaml.MappingNode):
            raise OctavoError(f"{name} must hold lines of `key: value`.")
        for key_node, value_node in root.value:
            key = str(loader.construct_object(key_node, deep=True))
            value = loader.construct_object(value_node, deep=True)
            origin = f"{key!r} on line {key_node.start_mark.line + 1} of {name}"
            value = None if value in ("", "~", "null", "Null", "NULL") else value
            yield Given(key.strip().lower().lstrip("-").replace("-", "_"), value, origin)
    except FileNotFoundError:
        raise OctavoError(f"{name} is neither a file nor a preset ({', '.join(presets)}).") from None
    except OSError as error:
        raise OctavoError(f"Cannot read {name}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its full text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise OctavoError(f"Line {line} of {name} is not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise OctavoError(f"{name} is nested too deeply.") from None
    except (OverflowError, ValueError):  # PyYAML passes on what chr() raises
        raise OctavoError(f"{name} has a \\U escape that is no character.") from None
    except yaml.YAMLError:
        raise OctavoError(f"{name} is not text in UTF-8.") from None
