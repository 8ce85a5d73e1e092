"""The `ortbridge` command. It imports PyTorch only once the arguments are known to be good."""

import argparse
import contextlib
import importlib.util
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import ortbridge
from ortbridge import disk_cache
from ortbridge.formats import FORMATS
from ortbridge.tools.compare.settings import BACKENDS, EXPORTERS, REFERENCES, Settings
from ortbridge.tools.messages import UsageError, one_line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _number(kind: type, least: float, most: float, wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
        return value

    return parse


_count = _number(int, 1, 1e9, "a whole number above 0")


def _model(text: str) -> str:
    file, _, function = text.rpartition(":")
    if text.startswith("hf:") and len(text) > 3:
        return text
    if not file.endswith(".py") or not function.isidentifier():
        raise argparse.ArgumentTypeError(f"needs file.py:function or hf:NAME, not {text!r}")
    if not Path(file).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file}")
    return text


def _add_model_arguments(parser: argparse.ArgumentParser) -> Any:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--model",
        type=_model,
        help="file.py:function, which returns the model and its arguments, or hf:NAME",
    )
    choice.add_argument(
        "-s",
        "--size",
        choices=["small", "middle", "large"],
        help="a built-in convolutional net of 0.3 MB (the default), 55 MB or 1 GB",
    )
    parser.add_argument("--device", help="move the model and its inputs there, such as cuda")
    return choice


def _add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--out",
        type=Path,
        default=Path("ortbridge-results"),
        metavar="DIR",
        help="folder for the results (%(default)s)",
    )
    add("-r", "--repeats", type=_count, default=20, help="timed runs (%(default)s)")
    add(
        "-w",
        "--warmups",
        type=_number(int, 0, 1e9, "a whole number"),
        default=3,
        help="runs before the timed ones (%(default)s)",
    )
    add(
        "-t",
        "--timeout",
        type=_number(float, 1e-3, 1e6, "seconds above 0"),
        default=600.0,
        metavar="SECONDS",
        help="time limit for each contender (%(default)g)",
    )
    add(
        "--threads",
        type=_number(int, 1, 4096, "a number of threads"),
        help="threads for every contender (PyTorch's default)",
    )
    add("--quantize", choices=FORMATS, help="the weights' format, for ortbridge's contenders")
    add(
        "--tolerance",
        type=_number(float, 0, 1e9, "a number from 0 up"),
        help="error past which an answer is wrong, as a share of its largest value (by dtype)",
    )


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(
        f'needs a JSON object such as {{"freeze": true}}, not {text!r}'
    )


def _add_diagnosis_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "--train", action="store_true", help="training mode, with the backward pass"
    )
    parser.add_argument(
        "--options", type=_json_object, metavar="JSON", help="the backend's options"
    )
    parser.add_argument(
        "--quantize", choices=FORMATS, help="that option, with freeze unless --train"
    )


def _parser() -> _Parser:
    parser = _Parser(prog="ortbridge", description="PyTorch on stock ONNX Runtime.")
    commands = parser.add_subparsers(required=True)

    def command(group: Any, name: str, summary: str, run: Any = None) -> argparse.ArgumentParser:
        made: argparse.ArgumentParser = group.add_parser(name, help=summary, description=summary)
        made.set_defaults(run=run)
        return made

    compare = command(commands, "compare", "find the fastest way to run a model")
    kinds = compare.add_subparsers(required=True, metavar="{exporters,backends}")

    exporters = command(kinds, "exporters", "compare the exporters to ONNX", _compare_exporters)
    _add_model_arguments(exporters)
    _add_comparison_arguments(exporters)
    names = REFERENCES + EXPORTERS
    exporters.add_argument(
        "--only",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"run only these of {', '.join(names)}",
    )
    exporters.add_argument("--profile", action="store_true", help="also profile each export")

    backends = command(kinds, "backends", "compare torch.compile's backends", _compare_backends)
    _add_model_arguments(backends).add_argument(
        "--layers", nargs="+", type=_count, metavar="N", help="sweep a Llama of these depths"
    )
    _add_comparison_arguments(backends)
    backends.add_argument(
        "--only",
        nargs="+",
        default=BACKENDS,
        metavar="NAME",
        help=f"run these backends and not {', '.join(BACKENDS)}",
    )
    backends.add_argument(
        "--backend", nargs="+", action="extend", default=[], metavar="NAME", help="run these too"
    )
    backends.add_argument(
        "--precision",
        nargs="+",
        choices=["float32", "mixed"],
        default=["float32"],
        help="mixed is autocast to bfloat16",
    )
    mode = backends.add_mutually_exclusive_group()
    mode.add_argument("--train", action="store_true", help="time the forward and backward passes")
    mode.add_argument(
        "--freeze", action="store_true", help="let Inductor and ortbridge fold the weights"
    )

    explain = command(commands, "explain", "show what runs where, and why", _explain)
    _add_diagnosis_arguments(explain)
    explain.add_argument(
        "--profile", action="store_true", help="add the time by operator and by module"
    )

    verify = command(commands, "verify", "compare with eager, and find what differs", _verify)
    _add_diagnosis_arguments(verify)
    verify.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("ortbridge-repro"),
        metavar="DIR",
        help="folder for the script that reproduces a difference (%(default)s)",
    )

    cache = command(commands, "cache", "show or clear the cache of compiled graphs", _cache)
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")

    command(commands, "doctor", "show what is installed, and run a small model", _doctor)
    commands.metavar = "{" + ",".join(commands.choices) + "}"
    return parser


def _spec(arguments: argparse.Namespace) -> str:
    return str(arguments.model or f"convnet:{arguments.size or 'small'}")


def _settings(arguments: argparse.Namespace, model: str, **more: bool) -> Settings:
    extra = ["rich", "matplotlib", "pandas", "openpyxl", "onnx", "onnxscript"]
    if missing := [name for name in extra if importlib.util.find_spec(name) is None]:
        raise UsageError(f"compare needs {', '.join(missing)}: pip install 'ortbridge[compare]'")
    return Settings(
        model=model,
        repeats=arguments.repeats,
        warmups=arguments.warmups,
        timeout_s=arguments.timeout,
        threads=arguments.threads,
        device=arguments.device,
        tolerance=arguments.tolerance,
        quantize=arguments.quantize,
        **more,
    )


def _unique(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _compare_exporters(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments, _spec(arguments))
    from ortbridge.tools.compare.exporters import Exporters

    return Exporters(settings, arguments.out, _unique(arguments.only), arguments.profile).run()


def _compare_backends(arguments: argparse.Namespace) -> int:
    depths = sorted(set(arguments.layers)) if arguments.layers else [None]
    model = f"llama:{depths[-1]}" if arguments.layers else _spec(arguments)
    freeze = arguments.freeze or bool(arguments.quantize and not arguments.train)
    settings = _settings(arguments, model, train=arguments.train, freeze=freeze)
    from ortbridge.tools.compare.backends import Backends

    names = _unique(arguments.only + arguments.backend)
    return Backends(settings, arguments.out, names, depths, _unique(arguments.precision)).run()


def _diagnose(tool: str, arguments: argparse.Namespace, **keywords: Any) -> Any:
    import torch

    from ortbridge.options import Options
    from ortbridge.tools import workload

    if arguments.quantize:
        implied = {"quantize": arguments.quantize, "freeze": not arguments.train}
        arguments.options = implied | (arguments.options or {})
    try:
        Options.parse(arguments.options)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    spec = _spec(arguments)
    built = workload.load(spec, train=arguments.train, device=arguments.device)
    keywords |= built.kwargs | {"ortbridge_options": arguments.options}
    try:
        with torch.set_grad_enabled(arguments.train):
            report = getattr(ortbridge, tool)(built.model, *built.args, **keywords)
    except Exception as error:
        raise UsageError(f"{spec} fails: {one_line(error)}") from error
    print(report)
    return report


def _explain(arguments: argparse.Namespace) -> int:
    _diagnose("explain", arguments, ortbridge_profile=arguments.profile)
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    return 0 if _diagnose("verify", arguments, ortbridge_repro=arguments.out).ok else 1


def _cache(arguments: argparse.Namespace) -> int:
    folder = disk_cache.folder()
    if folder is None:
        print(f"The cache is off. {disk_cache.ENVIRONMENT_VARIABLE} can name a folder for it.")
        return 0
    try:
        if arguments.action == "clear":
            print(f"Removed {disk_cache.clear():,} entries from {folder}.")
            return 0
        sizes = disk_cache.sizes()
    except OSError as error:
        raise UsageError(
            f"the cache in {folder} cannot be used: {error.strerror or error}"
        ) from None
    print(f"folder   {folder}")
    print(f"entries  {len(sizes):,}")
    print(f"size     {sum(sizes) / 2**20:,.1f} MiB of {disk_cache.LIMIT_BYTES / 2**20:,.0f} MiB")
    print("`ortbridge cache clear` removes them.")
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from ortbridge.tools.diagnosis.doctor import doctor

    return 0 if doctor() else 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        return int(arguments.run(arguments))
    except (UsageError, OSError) as error:
        print(
            f"ortbridge: {one_line(error).replace('ortbridge: ', '').rstrip('.')}.", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        print("ortbridge: interrupted.", file=sys.stderr)
        return 130
