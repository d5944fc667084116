"""Draws a swarm's status and a peer's sessions."""

from collections.abc import Sequence

from humanfriendly import format_size
from humanfriendly.text import pluralize
from rich.table import Table
from rich.text import Text

from peerd.cli.terminal import console, harmless
from peerd.protocol.messages import SessionInfo
from peerd.protocol.model import Blocks
from peerd.protocol.status import PeerStatus, Status


def short_id(peer: str) -> str:
    """Every id starts alike, so the end tells them apart."""
    return "…" + peer[-6:]


def _bar(spans: Sequence[Blocks], total: int, style: str, mark: str) -> Text:
    width = min(total, max(12, console().width - 64))
    firsts = [span.start * width // total for span in spans]
    cells = [
        range(first, max(first + 1, s.end * width // total)) for first, s in zip(firsts, spans, strict=True)
    ]
    bar = Text()
    for cell in range(width):
        held = any(cell in span for span in cells)
        bar.append(mark if held else "·", style if held else "dim")
    return bar


def _peer_row(peer: PeerStatus, status: Status, *, gone: bool) -> list[Text | str]:
    spans = [Blocks(peer.start, peer.end)] if peer.start is not None and peer.end is not None else []
    name = short_id(peer.id) + ("*" if peer.id == status.self else "")
    held = str(spans[0]) if spans else "none"
    if gone:
        return [name, held, _bar(spans, status.blocks, "dim", "░"), Text("gone", "yellow")]
    path = peer.path if peer.quantization in (None, "none") else peer.quantization
    reserved = peer.cache_reserved_bytes / max(peer.cache_total_bytes, 1)
    return [
        name,
        held,
        _bar(spans, status.blocks, "green", "█"),
        path or "",
        f"{peer.tokens_per_second:.0f}" if peer.tokens_per_second else "-",
        f"{peer.sessions}/{peer.legs}",
        f"{reserved:.0%} of {format_size(peer.cache_total_bytes)}" if spans else "",
    ]


def print_status(status: Status) -> None:
    verdict = Text("ready", "bold green") if status.ready else Text("not ready", "bold red")
    summary = f", {status.blocks} blocks on {pluralize(len(status.peers), 'peer')}"
    console().print(Text.assemble((harmless(status.model), "bold"), ": ", verdict, summary), soft_wrap=True)
    table = Table(
        "peer", "blocks", "", "path", "tok/s", "ses/legs", "cache reserved", box=None, pad_edge=False
    )
    for peer in status.peers:
        table.add_row(*_peer_row(peer, status, gone=False))
    for peer in status.gone:
        table.add_row(*_peer_row(peer, status, gone=True))
    if status.missing:
        table.add_row(Text("missing", "red"), "", _bar(status.missing, status.blocks, "red", "x"))
    console().print(table)
    console().print("* answered. ses/legs: sessions that entered there, legs that run there.", style="dim")
    for gap in status.missing:
        advice = f"Nobody holds blocks {gap}. Add a peer: peerd MODEL --join INVITE --blocks {gap}"
        console().print(advice, soft_wrap=True)


def print_sessions(sessions: Sequence[SessionInfo]) -> None:
    if not sessions:
        console().print("This peer is the entry of no session now.")
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("id", "state", "age", "prompt", "new", "reserved", "route"):
        table.add_column(heading, no_wrap=heading == "id")
    for session in sessions:
        route = "\n".join(f"{leg.start}:{leg.end} {short_id(leg.peer)}" for leg in session.legs)
        counts = (session.prompt_tokens, session.completion_tokens, session.reserved_tokens)
        table.add_row(
            *map(harmless, (session.id, session.state, f"{session.seconds:.0f} s", *map(str, counts), route))
        )
    console().print(table)
