"""Draws a swarm's status and a peer's sessions."""

from collections.abc import Iterator, Sequence

from humanfriendly import format_size
from humanfriendly.text import pluralize
from rich.table import Table
from rich.text import Text

from peerd.cli.terminal import console, harmless
from peerd.protocol.doctor.diagnosis import coverage, spares
from peerd.protocol.doctor.findings import named
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.membership.naming import label_of
from peerd.protocol.model import Blocks
from peerd.protocol.wire.messages import SessionInfo

_HEADINGS = ("peer", "blocks", "state", "engine", "tok/s", "load", "cache", "version")
_LEGEND = "* answered. load: sessions entered/legs run. cache: share reserved, of its size."
_STYLES = {"serving": "green", "loading": "cyan", "entry": "", "left": "dim"}  # the rest are yellow
_NARROWEST_BAR = 6
_SHORTEST_NAME = 6


def _bar(spans: Sequence[Blocks], total: int, width: int, style: str, mark: str) -> Text:
    cells = ["·"] * width
    for span in spans:
        first = span.start * width // total
        for cell in range(first, min(width, max(first + 1, span.end * width // total))):
            cells[cell] = mark
    bar = Text("".join(cells), "dim")
    bar.highlight_regex(f"{mark}+", f"not dim {style}")
    return bar


def _span(peer: PeerStatus) -> Blocks | None:
    return peer.blocks or (peer.loading.blocks if peer.loading else None)


def _cells(peer: PeerStatus, status: Status, name_width: int | None = None) -> list[str]:
    name = label_of(peer.id, peer.name and peer.name[:name_width]) + ("*" if peer.id == status.self else "")
    if peer.state in ("silent", "left"):
        return [name, str(peer.blocks or "none"), peer.state, "", "", "", "", peer.version]
    reserved = peer.cache_reserved_bytes / max(peer.cache_total_bytes, 1)
    return [
        name,
        str(_span(peer) or "none"),
        peer.state,
        " ".join(word for word in (peer.engine, peer.quantization) if word and word != "none"),
        f"{peer.tokens_per_second:.0f}" if peer.tokens_per_second else "-",
        f"{peer.sessions}/{peer.legs}",
        f"{reserved:.0%} {format_size(peer.cache_total_bytes)}" if peer.blocks else "",
        peer.version,
    ]


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _fitted(peers: Sequence[PeerStatus], status: Status) -> list[list[str]]:
    """Headings and rows. A narrow screen loses the versions if they are alike, then the ends of names."""

    def excess() -> int:
        return sum(_widths(rows)) + len(rows[0]) + _NARROWEST_BAR - console().width

    rows = [list(_HEADINGS), *(_cells(peer, status) for peer in peers)]
    if excess() > 0 and len({peer.version for peer in peers}) == 1:
        rows = [row[:-1] for row in rows]
    if (over := excess()) > 0:
        room = max(_SHORTEST_NAME, max((len(peer.name or "") for peer in peers), default=0) - over)
        rows[1:] = [_cells(peer, status, room)[: len(rows[0])] for peer in peers]
    return rows


def _table(status: Status) -> list[Text]:
    """Laid out here, because the bars take whatever width the other columns leave."""
    peers = [*status.peers, *status.gone]
    headings, *rows = _fitted(peers, status)
    widths = _widths([headings, *rows])
    width = min(status.blocks, max(_NARROWEST_BAR, console().width - sum(widths) - len(widths)))
    gap = "  " if sum(widths) + 2 * len(widths) + width <= console().width else " "

    def line(cells: Sequence[str], bar: Text, state_style: str = "") -> Text:
        texts = [Text(harmless(cell).ljust(room)) for cell, room in zip(cells, widths, strict=False)]
        texts[2].stylize(state_style)
        joined = Text(gap).join([*texts[:2], bar, *texts[2:]])
        joined.rstrip()
        return joined

    lines = [line(headings, Text(" " * width))]
    lines[0].stylize("bold")
    if status.missing:
        lines.append(line(["missing", "", ""], _bar(status.missing, status.blocks, width, "red", "x")))
    for peer, cells in zip(peers, rows, strict=True):
        span, style = _span(peer), _STYLES.get(peer.state, "yellow")
        mark = "█" if peer.blocks and peer.state not in ("silent", "left") else "░"
        lines.append(line(cells, _bar([span] if span else [], status.blocks, width, style, mark), style))
    return lines


def headline(status: Status) -> Text:
    verdict = Text("ready", "bold green") if status.ready else Text("not ready", "bold red")
    summary = f", {status.blocks} blocks on {pluralize(len(status.peers), 'peer')}"
    return Text.assemble((harmless(status.model), "bold"), ": ", verdict, summary)


def _remarks(status: Status) -> Iterator[str]:
    if status.ready:
        yield f"Usable context: {status.usable_context:,} of the model's {status.context:,} tokens."
        yield next((finding.message for finding in spares(status)), "No single loss would stop the swarm.")
    for finding in coverage(status):
        yield f"{finding.message} {finding.fix}" if finding.level == "fault" else finding.message
    for adapter in status.adapters:
        state = f"lacks blocks {' and '.join(map(str, adapter.missing))}" if adapter.missing else "is ready"
        if sum(other.name == adapter.name for other in status.adapters) > 1:
            state = "is refused while other files have its name"
        yield f"Adapter {adapter.name} ({adapter.digest[:12]}) {state}, on {named(status, adapter.peers)}."
    for peer in status.peers:
        for spare in peer.spares:
            progress = f"{spare.cached:,} of a session's {spare.tokens:,} tokens"
            yield f"Warm spare for blocks {spare.blocks}: {peer.label}, with {progress}."
    if outbound := [peer.id for peer in status.peers if not peer.inbound]:
        yield f"Reachable only outbound: {named(status, outbound)}."


def _other_models(status: Status) -> Iterator[str]:
    for name in status.models:
        if name != status.model:
            peers = [peer.id for peer in status.peers if peer.model == name]
            role = "The default is" if name == status.models[0] else "Also served:"
            yield f"{role} {name}, on {named(status, peers) if peers else 'no peer'}. Pick it with --model."


def draw_status(whole: Status) -> Text:
    """The table comes last, so that a screen too short for it still shows what matters."""
    status = whole.without_other_models()
    remarks = [Text(harmless(remark)) for remark in (*_remarks(status), *_other_models(whole))]
    return Text("\n").join([headline(status), *remarks, Text(), *_table(status), Text(_LEGEND, "dim")])


def print_status(status: Status) -> None:
    console().print(draw_status(status), soft_wrap=True)


def print_sessions(sessions: Sequence[SessionInfo]) -> None:
    if not sessions:
        console().print("This peer is the entry of no session now.")
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("id", "state", "age", "prompt", "new", "reserved", "route"):
        table.add_column(heading, no_wrap=heading == "id")
    for session in sessions:
        route = "\n".join(f"{leg.start}:{leg.end} {label_of(leg.peer, leg.name)}" for leg in session.legs)
        for spare in session.spares:
            share = spare.cached / max(1, session.prompt_tokens + session.completion_tokens)
            route += f"\n{spare.start}:{spare.end} {label_of(spare.peer, spare.name)} (spare, {share:.0%})"
        counts = (session.prompt_tokens, session.completion_tokens, session.reserved_tokens)
        table.add_row(
            *map(harmless, (session.id, session.state, f"{session.seconds:.0f} s", *map(str, counts), route))
        )
    console().print(table)
