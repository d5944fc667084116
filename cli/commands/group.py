"""`swarmctl`'s commands. Each imports what it needs as it runs, so that all of them start quickly."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from peerd.cli.arguments import (
    Target,
    checked_options,
    json_option,
    model_option,
    read_prompt,
    revision_option,
    sampling_options,
    target_options,
)
from peerd.cli.commands import approving, disk, explaining, looking_after, removing
from peerd.cli.commands.service import service
from peerd.cli.connecting import with_swarm
from peerd.cli.terminal import Interrupted, complain, print_json
from peerd.daemon.admin.commands import ask_peer
from peerd.daemon.settings.peer_settings import FIRST_MODEL, OPTIONS, flag_of
from peerd.protocol.errors import Internal, InvalidRequest, SetupError, SwarmError
from peerd.protocol.requests.events import Error
from peerd.protocol.requests.options import check_prompt
from peerd.protocol.version import RELEASE
from peerd.protocol.weight_formats import WEIGHT_FORMATS
from peerd.protocol.wire.messages import SessionInfo

if TYPE_CHECKING:
    from peerd.client import Swarm

Join = tuple[str, ...]


@click.group(
    commands=[
        *explaining.COMMANDS,
        *looking_after.COMMANDS,
        *disk.COMMANDS,
        *removing.COMMANDS,
        approving.approve,
        service,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(RELEASE)
def swarmctl() -> None:
    """Use a swarm of peerd peers, and look after the peer on this machine.

    Commands go to the peer that runs here, or to any swarm with --join INVITE after the command's name.

    \b
    swarmctl demo                        see it work, with nothing set up
    swarmctl generate "Once upon a time" --max-new-tokens 50
    swarmctl chat --join INVITE
    swarmctl status
    swarmctl doctor                      say what is wrong, and how to fix it
    """


def run_command(arguments: list[str]) -> int:
    error: SwarmError
    try:
        with swarmctl.make_context("swarmctl", list(arguments) or ["--help"]) as context:
            swarmctl.invoke(context)
        return 0
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.UsageError as mistake:
        command = mistake.ctx.command_path if mistake.ctx else "swarmctl"
        error = InvalidRequest(f"{_with_hint(mistake)} See `{command} --help`.")
    except KeyboardInterrupt:
        error = Interrupted()
    except SetupError as failure:
        error = Internal(str(failure))
    except SwarmError as failure:
        error = failure
    if "--json" in arguments:
        print_json(Error.of(error))
    elif not isinstance(error, Interrupted):
        complain("swarmctl", error.message)
    return 130 if isinstance(error, Interrupted) else 2 if error.callers_fault else 1


def _with_hint(mistake: click.UsageError) -> str:
    message = mistake.format_message()
    message += "" if message.endswith((".", "?")) else "."
    if isinstance(mistake, click.NoSuchOption) and mistake.ctx and mistake.ctx.parent is None:
        return f"{message} Options come after the command's name."
    if isinstance(mistake, click.NoSuchOption) and mistake.option_name in map(flag_of, OPTIONS):
        return f"{mistake.option_name} is an option of `peerd`, not of this command."
    if "extra argument" in message and mistake.ctx and mistake.ctx.info_name == "plan":
        return f"{message} Repeat --memory for each machine."
    if "extra argument" in message and mistake.ctx and mistake.ctx.info_name == "chat":
        return f"{message} Pick a model with --model, or ask one question with `swarmctl generate --chat`."
    return f"{message} Put text with spaces in quotes." if "extra argument" in message else message


@swarmctl.command()
@click.argument("prompt", default="Explain in a few sentences why the sky is blue.")
@click.option("--model", default=FIRST_MODEL, show_default=True, help="A chat model, named as for peerd.")
@click.option("--kill/--no-kill", default=True, help="Whether to start a spare and kill a peer mid-answer.")
@sampling_options
@json_option
@revision_option
def demo(prompt: str, model: str, kill: bool, as_json: bool, **options: Any) -> None:
    """Start a swarm on this machine, stream a chat answer, and clean up.

    Three peers each hold a third of the model. One is killed in the middle of the answer, and a spare
    takes over. The first run downloads the model (270 MB).
    """
    checked = checked_options(options)
    check_prompt(prompt := read_prompt(prompt))
    checked.setdefault("temperature", 0)
    checked.setdefault("max_new_tokens", 200)
    from peerd.cli.commands.demo import demo

    demo(model, prompt, checked, kill=kill, as_json=as_json)


@swarmctl.command()
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, in the model's template.")
@click.option("--suffix", metavar="TEXT", help="Fill in the middle, between PROMPT and this text.")
@click.option("--prompt-logprobs", type=int, metavar="N", help="With --json, score the prompt and N rivals.")
@model_option
@sampling_options
@target_options
def generate(
    prompt: str,
    chat: bool,
    model: str | None,
    join: Join,
    state_dir: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream a completion of PROMPT; `-` reads it from stdin.

    \b
    swarmctl generate "The capital of France is" --max-new-tokens 8 --temperature 0
    swarmctl generate --chat - < question.txt

    The exit status is 0 when done, 2 for a mistake in the request, 1 for a failure and 130 for Ctrl-C.
    """
    checked = checked_options(options)
    check_prompt(prompt := read_prompt(prompt), checked.get("suffix"))
    from peerd.cli.showing import answer, text_display

    async def run(swarm: "Swarm") -> None:
        messages = [{"role": "user", "content": prompt}] if chat else None
        request = partial(swarm.generate, None if chat else prompt, messages=messages, **checked)
        if as_json:
            print_json(await answer(request, print_json))
        else:
            with text_display() as display:
                await answer(request, display)

    with_swarm(Target.of(join, state_dir).find_invites(), run, model)


@swarmctl.command()
@click.option("--system", metavar="TEXT", help="A system message for the conversation.")
@model_option
@sampling_options
@target_options
def chat(
    system: str | None, model: str | None, join: Join, state_dir: str | None, as_json: bool, **options: Any
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, /clear starts afresh, and /bye leaves."""
    checked = checked_options(options)
    from peerd.cli.commands.interactive import chat

    target = Target.of(join, state_dir)
    with_swarm(
        target.find_invites(),
        lambda swarm: chat(swarm.renewing(target.find_invites), system, checked, as_json=as_json),
        model,
    )


@swarmctl.command()
@target_options
def sessions(join: Join, state_dir: str | None, as_json: bool) -> None:
    """List the sessions that entered at a peer, with their routes."""
    target = Target.of(join, state_dir)
    if target.invites:
        listing = with_swarm(target.invites, lambda swarm: swarm.sessions())
    else:
        listing = ask_peer(target.folder, "sessions", list[SessionInfo])
    if as_json:
        print_json({"sessions": listing})
    else:
        from peerd.cli.tables import print_sessions

        print_sessions(listing)


@swarmctl.command()
@click.argument("model")
@click.option(
    "--memory",
    "memories",
    metavar="SIZE",
    multiple=True,
    required=True,
    help="What one machine can give to weights and cache, like 16GB. Repeat it for each machine.",
)
@click.option(
    "--quantize", metavar="|".join(WEIGHT_FORMATS), help="Plan for this alone. Default: each in turn."
)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda", "mps", "vulkan"]), default="cpu", help="Default: cpu."
)
@click.option("--max-length", metavar="N", help="The tokens to leave room for. Default: at least 2,048.")
@json_option
@revision_option
def plan(model: str, memories: tuple[str, ...], device: str, as_json: bool, **options: str | None) -> None:
    """Say whether MODEL fits some machines, and print the command for each. No weights are downloaded.

    \b
    swarmctl plan Qwen/Qwen3-8B --memory 16GB --memory 8GB

    The exit status is 0 if it fits at some quantisation, and 1 if not.
    """
    from peerd.cli.commands.plan import show_plan

    if not show_plan(model, memories, device, options, as_json=as_json):
        raise click.exceptions.Exit(1)
