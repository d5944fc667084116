"""`swarmctl plan`: checks its options, and draws the answer."""

from collections.abc import Mapping, Sequence

from humanfriendly import format_size
from humanfriendly.text import pluralize
from rich.table import Table
from rich.text import Text

from peerd.cli.terminal import console, harmless, print_json, progress_bars
from peerd.daemon.planning import MachineMemory, MachinePlan, Plan, SwarmLayout, make_plan
from peerd.daemon.settings.peer_settings import flag_of, parse_values
from peerd.protocol.errors import InvalidRequest, SetupError

_LEAST_MEMORY = 1024  # below this, the unit was forgotten


def show_plan(
    model: str, memories: Sequence[str], device: str, options: Mapping[str, str | None], *, as_json: bool
) -> bool:
    """Returns whether the model fits. The options are parsed as `peerd` will parse them."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        settings = parse_values({"model": model, **given}, flag_of)
        machines = [_memory(written) for written in memories]
    except SetupError as error:
        raise InvalidRequest(str(error)) from None
    if device in ("cuda", "vulkan"):  # which would spread over every GPU
        device += ":0"
    with progress_bars() as progress:
        plan = make_plan(
            settings["model"],
            machines,
            settings.get("quantize"),
            settings.get("max_length"),
            device,
            progress,
        )
    print_json(plan) if as_json else _print_plan(plan)
    return plan.fits


def _memory(written: str) -> MachineMemory:
    size = parse_values({"memory": written}, flag_of)["memory"]
    if size < _LEAST_MEMORY:
        raise SetupError(f"--memory {written} is only {format_size(size)}. Add a unit, as in 16GB.")
    return MachineMemory(size, "".join(written.split()))


def _print_plan(plan: Plan) -> None:
    best = next((layout for layout in plan.layouts if layout.fits), None)
    if best is None:
        verdict = Text("does not fit", "bold red")
    else:
        verdict = Text(
            "fits" if best.quantization == "none" else f"fits as {best.quantization}", "bold green"
        )
    summary = f" ({pluralize(plan.blocks, 'block')}, context of {plan.context:,} tokens)"
    _say(Text.assemble((harmless(plan.model), "bold"), " ", verdict, summary))
    for layout in plan.layouts:
        if layout.fits or layout is plan.layouts[0]:
            _say()
        _print_layout(layout, "to copy" if plan.local else "download")
    _say()
    if best is None:
        _print_ways_out(plan)
    else:
        _print_commands(best, plan)
    notes = [_engine_note(plan.layouts[0]), *plan.notes]
    if best and plan.bytes_per_second:
        notes.append(
            "Speeds are rough: for one stream at a short context, on a LAN of machines that read memory "
            f"as this one does, at {format_size(round(plan.bytes_per_second, -9))}/s."
        )
    if missing := list(plan.unsupported):
        notes.append(f"{' and '.join(missing)} cannot be used; --quantize {missing[0]} says why.")
    notes.append(
        "--memory is for weights and cache. Leave about 1 GB more for peerd, and some for the system."
    )
    _say()
    for note in notes:
        _say(Text(harmless(note), "dim"))


def _engine_note(layout: SwarmLayout) -> str:
    if layout.path == "native":
        return "The native kernel runs it."
    if layout.path == "llamacpp":
        return f"llama.cpp runs it, because the native kernel declines: {layout.declined}."
    why = f"which is slower, because the native kernel declines it: {layout.declined}"
    return f"Transformers runs it, {why if layout.declined else 'because the native kernel needs a CPU'}."


def _say(text: Text | str = "") -> None:
    console().print(text, soft_wrap=True)


def _title(layout: SwarmLayout) -> str:
    return "Exact" if layout.quantization == "none" else layout.quantization


def _print_layout(layout: SwarmLayout, fetched: str) -> None:
    speed = f", about {layout.tokens_per_second:g} tokens a second" if layout.tokens_per_second else ""
    outcome = (
        (f"room for {layout.tokens:,} tokens{speed}", "green") if layout.fits else ("does not fit", "red")
    )
    _say(
        Text.assemble(
            (_title(layout), "bold"), f": {format_size(layout.weights_bytes)} of weights, ", outcome
        )
    )
    if layout.fits:
        table = Table(box=None, header_style="dim")
        for heading in ("machine", "memory", "blocks", "weights", "cache", "tokens", fetched):
            table.add_column(heading, justify="right", overflow="fold")
        for number, machine in enumerate(layout.machines, 1):
            table.add_row(str(number), format_size(machine.memory_bytes), *_cells(machine))
        console().print(table)


def _cells(machine: MachinePlan) -> list[str]:
    if machine.command is None:
        return ["none"]
    weights, cache, download = (
        "unknown" if size is None else format_size(size)
        for size in (machine.weights_bytes, machine.cache_bytes, machine.download_bytes)
    )
    return [f"{machine.start}:{machine.end}", weights, cache, f"{machine.tokens:,}", download]


def _print_commands(layout: SwarmLayout, plan: Plan) -> None:
    commands = [(number, each.command) for number, each in enumerate(layout.machines, 1) if each.command]
    first = commands[0][0]
    for number, command in commands:
        advice = "" if number == first else f", then give its code to `swarmctl approve` on machine {first}"
        _say(Text(f"# On machine {number}{advice}", "dim"))
        _say(Text(harmless(command), "bold"))
    if commands[1:]:
        _say(Text(f"# Across networks, replace --pair by --join and machine {first}'s invite", "dim"))
    if others := [other.quantization for other in plan.layouts if other.fits and other is not layout]:
        _say()
        _say(
            f"For the commands of another plan, add {' or '.join(f'--quantize {other}' for other in others)}."
        )


def _print_ways_out(plan: Plan) -> None:
    _say(f"Choose a smaller model, or add one machine. For room for {plan.needed_tokens:,} tokens, it needs:")
    for layout in plan.layouts:
        _say(f"  {_title(layout) + ':':6} --memory {_rounded_up(layout.missing_bytes)}")


def _rounded_up(size: int) -> str:
    """To two digits, and never down, so that the advice can be typed as it stands."""
    step = 10 ** max(len(str(size)) - 2, 0)
    return str(format_size(-(-size // step) * step)).replace(" ", "")
