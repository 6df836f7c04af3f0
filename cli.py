"""The `octavo` command. Only the command that is named gets imported."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from . import __version__
from .configs.errors import OctavoError
from .configs.loading import is_list, load_settings
from .configs.log import show_log
from .configs.settings import EngineSettings

# The words on the command line: ("module:function", summary). A function's parameters are the command's
# arguments, as typer reads them. One that is annotated with a settings schema becomes MODEL, --config
# and a flag for each field.
COMMANDS = {
    "serve": ("server.serve:serve", "Serve a model over an OpenAI-style API."),
    "generate": ("server.generate:generate", "Stream one completion."),
    "chat": ("server.chat:chat", "Chat with a running server."),
    "plan": ("tools.commands:plan", "Size a model and its cache, and see what fits a GPU."),
    "quality": ("tools.commands:quality", "Measure what a lossy cache setting costs."),
    "analyze": ("tools.commands:analyze", "Find the layers that can spare cache."),
    "convert": ("tools.commands:convert", "Write a checkpoint with fewer KV heads."),
    "bench serve": ("tools.commands:bench_serve", "Load any OpenAI-compatible servers, side by side."),
    "bench kernels": ("tools.commands:bench_kernels", "Time the GPU kernels, or tune their tiles."),
}
GROUPS = {"bench": "Measure a server or the kernels."}


def main() -> None:
    show_log(logging.INFO)
    try:
        _application(sys.argv[1:])(prog_name="octavo")
    except (OctavoError, OSError) as error:
        sys.exit(f"octavo: {error}")


def _application(arguments: list[str]) -> typer.Typer:
    def group(summary: str) -> typer.Typer:
        return typer.Typer(
            help=summary,
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        )

    root = group("Octavo: a paged KV-cache inference server.")
    root.callback()(_root_flags)
    groups = {name: group(summary) for name, summary in GROUPS.items()}
    for name, (target, summary) in COMMANDS.items():
        words = name.split()
        parent = groups[words[0]] if len(words) > 1 else root
        if arguments[: len(words)] == words:
            module, _, attribute = target.partition(":")
            function = getattr(importlib.import_module(f".{module}", __package__), attribute)
            parent.command(words[-1], help=inspect.getdoc(function) or summary)(_with_flags(function))
        else:
            parent.command(words[-1], help=summary)(lambda: None)
    for name, commands in groups.items():
        root.add_typer(commands, name=name)
    return root


def _show_version(asked: bool) -> None:
    if asked:
        print(f"octavo {__version__}")
        raise typer.Exit


def _root_flags(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _with_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, taking flags in place of its settings parameter."""
    own = dict(inspect.signature(function, eval_str=True).parameters)
    for name, parameter in own.items():
        if isinstance(schema := parameter.annotation, type) and issubclass(schema, EngineSettings):
            del own[name]
            break
    else:
        return function

    following = next((name for name, parameter in own.items() if parameter.default is parameter.empty), None)

    def command(config: str | None, model_flag: str | None, **values: Any) -> None:
        flags = {field: values.pop(field) for field in schema.model_fields}
        # A lone argument is the one that follows MODEL, if the model is named elsewhere.
        lone = flags.pop("model") if following and values[following] is None else None
        if model_flag and flags.get("model") not in (None, model_flag):
            raise typer.BadParameter("Give either MODEL or --model.")
        settings = load_settings(schema, flags | {"model": model_flag or flags.get("model")}, config, lone)
        if following and values[following] is None:
            if lone in (None, settings.model):
                raise typer.BadParameter(f"Give {following.upper()} too.")
            values[following] = lone
        function(**{name: settings}, **values)

    model = typer.Argument(metavar="MODEL", help=schema.model_fields["model"].description)
    config = typer.Option(metavar="FILE", help="A YAML file of settings, or a preset's name.")
    parameters = [
        _parameter("model", Annotated[str | None, model]),
        *(_parameter(key, each.annotation, None if key == following else each.default) for key, each in own.items()),
        _parameter("model_flag", Annotated[str | None, typer.Option("--model", hidden=True)]),  # as vLLM has it
        _parameter("config", Annotated[str | None, config]),
        *(_flag(key, field) for key, field in schema.model_fields.items() if key != "model"),
    ]
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values reach the schema as text, so a flag is checked exactly as a variable or a file is."""
    kind = field.annotation
    kinds = [kind, *get_args(kind)]
    choices = [str(choice) for each in kinds if get_origin(each) is Literal for choice in get_args(each)]
    metavar = "|".join(choices) or ("N" if int in kinds else "X" if float in kinds else "TEXT")
    default = "" if field.default in (None, [], False) else f"  [default: {field.default}]"
    option = typer.Option(help=f"{field.description}{default}", metavar=None if kind is bool else metavar)
    parsed = bool if kind is bool else list[str] if is_list(kind) else str
    return _parameter(name, Annotated[parsed | None, option])


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
