import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from peerd.cli.tables import draw_status
from peerd.protocol.doctor.diagnosis import diagnose
from peerd.protocol.doctor.examination import (
    Dial,
    DialReport,
    Examination,
    Refusal,
    UnusedGpu,
    contact_of,
    neighbours,
)
from peerd.protocol.doctor.findings import Machine, Observations, Visit
from peerd.protocol.doctor.rehearsal import RehearsedFailure, Run, judge
from peerd.protocol.doctor.remedies import remedies
from peerd.protocol.doctor.status import Status, peer_status, status_of
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.records import Claim, DeviceOffer, Intent, Offer, PeerRecord, SpanLoad
from peerd.protocol.model import AdapterId, Blocks, Footprint, Manifest, ModelInfo, Sampling
from peerd.protocol.requests.events import RouteLeg
from peerd.protocol.version import RELEASE, WIRE
from tests.protocol.seeded import seeded
from tests.protocol.swarms import SHAPE, holder

MODEL = ModelInfo(Manifest("model", None, {"weights": "1"}), 6, 100, 1000, frozenset(), Sampling())
MACHINE = Machine(100, 50, 0, None)


def record(peer, *blocks, host="192.0.2.1", load=None, span=None, **fields):
    spans = (SpanLoad(replace(holder(peer, *blocks).span, **span or {}), **load or {}),) if blocks else ()
    contact = Contact(peer, (Address(host, 1),))
    plain = PeerRecord(contact, 1, MODEL.manifest.digest, RELEASE, 1, spans, sessions=0)
    return replace(plain, **fields)


def status(*live, gone=()):
    return status_of(MODEL, live[0].peer, live, gone)


def findings(*live, reports=None, machine=MACHINE, **observed):
    examination = Examination(status(*live), list(live), reports or {})
    visit = Visit([], MODEL.manifest, examination.status, examination)
    return {finding.check: finding for finding in diagnose(Observations(machine, visit, True, **observed))}


SPARED = (record("a", 0, 6), record("b", 0, 6))
spans = st.lists(st.integers(0, 6), min_size=2, max_size=2, unique=True).map(sorted)


@seeded()
@given(st.lists(spans, min_size=1, max_size=6))
def test_the_single_losses_are_those_that_leave_the_swarm_not_ready(held):
    entry, live = record("entry"), [record(f"p{index}", *span) for index, span in enumerate(held)]
    fatal = {lost.peer for lost in live if not status(entry, *(r for r in live if r is not lost)).ready}
    whole = status(entry, *live)
    assert set(whole.single_losses) == (fatal if whole.ready else set())


def test_the_only_peer_that_can_be_dialled_is_a_single_loss():
    hidden = [replace(each, inbound=False) for each in SPARED]
    assert status(record("door"), *hidden).single_losses == ["door"]


def test_a_lone_peer_is_not_told_that_others_would_move():
    assert "would move" not in findings(record("a", 0, 6))["single_loss"].message
    assert "would move" in findings(record("a", 0, 3), record("b", 3, 6))["single_loss"].message


def test_a_draining_peer_is_no_spare():
    report = status(record("a", 0, 6), record("b", 0, 6, load={"draining": True}))
    assert (report.single_losses, report.peers[1].state) == (["a"], "draining")


@seeded(20)
@given(st.integers(1, 40))
def test_every_peer_is_dialled_by_those_that_it_dials_and_by_few(size):
    ring = [Contact(f"p{index}") for index in range(size)]
    pairs = {(each.peer, other.peer) for each in ring for other in neighbours(each.peer, ring)}
    assert pairs == {(b, a) for a, b in pairs if a != b} and len(pairs) == size * min(size - 1, 8)


def test_an_ipv6_address_survives_the_status():
    assert contact_of(peer_status(peer := record("a", host="2001:db8::1"))) == peer.contact


def test_a_healthy_swarm_has_no_findings():
    assert findings(*SPARED) == {}


def test_only_blocks_that_nobody_is_loading_ask_for_another_peer():
    loader = record("b", intent=Intent(claim=Claim(Blocks(2, 4), "downloading", 1, 4)))
    found = findings(record("a", 0, 2), loader)
    assert found["loading"].level == "fault" and "2:4 (downloading 25%)" in found["loading"].message
    assert found["missing_blocks"].fix.startswith("Add a peer with `peerd --blocks 4:6 --join`")


def test_missing_blocks_name_the_peer_that_had_them():
    drawing = draw_status(status(record("a", 0, 3), gone=[record("b", 3, 6), record("c", 0, 3)])).plain
    assert "Nobody holds blocks 3:6. Bring back …b, or add a peer" in drawing


def test_too_little_memory_says_how_much_more_is_needed():
    device = DeviceOffer(Footprint((10_000,) * 6, 0, 0, 0, SHAPE), memory=45_000)
    found = findings(record("a", 0, 4, intent=Intent(Offer((device,), None, 1000, True))))["memory"]
    assert found.level == "fault" and "--memory 23KB" in found.fix and "--quantize" in found.fix
    stored = record(
        "a", 0, 4, span={"quantization": "Q8_0"}, intent=Intent(Offer((device,), None, 1000, True))
    )
    assert "a smaller GGUF file" in findings(stored)["memory"].fix


@pytest.mark.parametrize(
    ("span", "option"), [({"cache_bytes": 700}, "cache"), ({"max_length": 100}, "length")]
)
def test_a_short_context_names_the_option_that_bounds_it(span, option):
    found = findings(record("a", 0, 6, span=span))["context"]
    assert "hold 100 tokens" in found.message and option in found.fix


@pytest.mark.parametrize(("trip", "peers"), [(0.002, ["b"]), (0.5, ["a", "b"])])
def test_the_slowest_hop_is_a_leg_or_a_link(trip, peers):
    first = record("a", 0, 3, load={"seconds_per_block": 0.01}, round_trips={"b": trip})
    found = findings(first, record("b", 3, 6, load={"seconds_per_block": 0.02}))["slowest_hop"]
    assert sorted(found.peers) == peers


def test_the_slowest_hop_is_on_the_route_that_requests_take():
    slow = record("a", 0, 6, load={"seconds_per_block": 1})
    assert findings(slow, record("b", 0, 6, load={"seconds_per_block": 0.01}))["slowest_hop"].peers == ["b"]


@pytest.mark.parametrize(
    ("check", "level", "third", "observed"),
    [
        ("version", "warning", record("c", release="9.9"), {}),
        ("kernel", "note", record("c", 0, 6, span={"path": "transformers"}), {}),
        ("loopback", "warning", record("c", host="127.0.0.1"), {}),
        ("outbound_only", "note", record("c", inbound=False), {}),
        ("wrong_model", "fault", None, {"given": Manifest("other", None, {"weights": "2"})}),
        ("wrong_model", "warning", None, {"remembered": Manifest("other", None, {"weights": "2"})}),
        ("wrong_key", "warning", None, {"other_key": True}),
        ("refused", "warning", None, {"reports": {"a": DialReport([], [Refusal("192.0.2.9", "no key")])}}),
        ("memory", "warning", None, {"machine": replace(MACHINE, available_bytes=1)}),
        ("memory", "warning", None, {"machine": replace(MACHINE, swapped_in_per_second=1e8)}),
        ("kernel", "warning", None, {"machine": replace(MACHINE, kernel_problem="not built; build it")}),
    ],
)
def test_one_flaw_gives_one_finding(check, level, third, observed):
    found = findings(*SPARED, *filter(None, [third]), **observed)
    assert {name: finding.level for name, finding in found.items()} == {check: level}


@pytest.mark.parametrize(("back", "level"), [(None, "warning"), ("no answer", "fault")])
def test_a_failed_dial_is_a_fault_only_if_the_way_back_fails_too(back, level):
    dials = {"a": [Dial("b"), Dial("c")], "b": [Dial("c", "no answer")], "c": [Dial("b", back)]}
    reports = {peer: DialReport(each, []) for peer, each in dials.items()}
    found = findings(*SPARED, record("c"), reports=reports)["unreachable"]
    assert found.level == level and "…c cannot be dialled from …b: no answer" in found.message


def test_an_unused_gpu_is_a_note_with_its_peers_own_way_out():
    older = msgspec.convert({"type": "dial_report", "dials": [], "refusals": []}, DialReport)
    reports = {"a": older, "b": DialReport([], [], [UnusedGpu("AMD", "it lacks x", "Run `install x`.")])}
    (found,) = findings(*SPARED, reports=reports).values()
    assert (found.level, found.check, found.peers) == ("note", "gpu", ["b"])
    assert "its AMD GPU unused: it lacks x." in found.message and found.fix.startswith("Run `install x`.")


def test_the_status_names_each_peers_engine_even_if_an_older_peer_answered():
    holding = record("a", 0, 6, span={"path": "llamacpp", "quantization": "Q4_K_M"})
    answer = msgspec.to_builtins(status(holding, record("b")))
    assert [peer.pop("engine") for peer in answer["peers"]] == ["llamacpp", None]
    assert "llamacpp Q4_K_M" in draw_status(msgspec.convert(answer, Status)).plain


def test_the_status_of_200_peers_fits_80_columns():
    span = {"path": "transformers", "cache_bytes": 123_450_000}
    live = [record(f"peer{n:04}", n % 5, n % 5 + 2, span=span, load={"legs": n}) for n in range(200)]
    report = status(*live)
    assert report.usable_context == MODEL.context
    assert max(map(len, draw_status(report).plain.splitlines())) <= 80


@pytest.mark.parametrize(
    ("heir", "tokens", "error", "shortfall"),
    [
        ("b", [1, 2], None, None),
        ("a", [1, 2], None, "nobody else"),
        ("b", [1, 9], None, "tokens differ"),
        ("int8", [1, 9], None, None),
        ("gpu", [1, 9], None, None),
        ("b", [1], "lost", "failed: lost"),
    ],
)
def test_a_drill_falls_short_without_a_spare_an_answer_or_an_owed_match(heir, tokens, error, shortfall):
    others = record("int8", 0, 6, span={"precision": "int8"}), record("gpu", 0, 6, span={"path": "torch"})
    calm = Run([1, 2], [0, 1], [(0, [RouteLeg("a", 0, 6)])])
    run = Run(tokens, [0, 3][: len(tokens)], [*calm.routes, (1, [RouteLeg(heir, 0, 6)])], error)
    verdict = judge(calm, run, RehearsedFailure(0, 1), status(*SPARED, *others))
    assert shortfall in verdict.shortfall if shortfall else verdict.shortfall is None
    assert verdict.pause_seconds == (None if error else 3)


def test_an_adapter_that_cannot_be_used_is_a_warning():
    poet, other = ({"adapters": (AdapterId("poet", digit * 32),)} for digit in "12")
    assert findings(record("a", 0, 6, span=poet), record("b", 0, 6)) == {}
    gap = findings(record("a", 0, 2, span=poet), record("b", 0, 6))["adapter"]
    assert gap.level == "warning" and "2:6" in gap.message and "--adapter poet=" in gap.fix
    clash = findings(record("a", 0, 6, span=poet), record("b", 0, 6, span=other))["adapter"]
    assert "different files" in clash.message and clash.peers == ["a", "b"]
    assert "adapter" not in findings(record("a", 0, 2, span=poet))


def test_peers_of_one_name_are_told_apart_even_on_a_narrow_screen():
    live = [record(f"peer{n:06}", 3 * n, 3 * n + 3, name="Johannas-MacBook-Pro-in-the-den") for n in (0, 1)]
    assert all(each.label in findings(*live)["single_loss"].message for each in live)
    rows = [line for line in draw_status(status(*live)).plain.splitlines() if "serving" in line]
    assert [row.split()[0].partition("#")[2] for row in rows] == ["000000*", "000001"]
    assert all(row.startswith("Johannas") and len(row) <= 80 for row in rows)


def test_the_hint_to_join_names_the_inviter_and_any_model_but_the_default():
    report = status(record("a", 0, 3, name="den"))
    hint = "`peerd --blocks 3:6 --join` and the invite that `swarmctl invite` prints on den#a."
    assert hint in draw_status(report).plain
    assert "`peerd model --blocks 3:6" in draw_status(replace(report, models=["default", "model"])).plain
    assert "on that machine" in draw_status(status(record("a", 0, 3, host="127.0.0.1"))).plain


def test_no_hint_contradicts_another_or_advises_what_is_done_already():
    device = DeviceOffer(Footprint((10_000,) * 6, 0, 0, 0, SHAPE), memory=45_000)
    offer = Intent(Offer((device,), None, 1000, True))
    live = [record("a", 0, 4, span={"quantization": "int4"}, intent=offer)]
    visit = Visit([], MODEL.manifest, status(*live), Examination(status(*live), live, {}))
    found = diagnose(Observations(replace(MACHINE, available_bytes=1), visit, True))
    fixes = " ".join(finding.fix for finding in found)
    assert fixes.count("`peerd ") == 1 and "Raise --memory on the peers of other machines" in fixes
    assert "lower --memory" not in fixes and "--quantize" not in fixes


def test_a_member_that_an_invite_outlived_is_no_finding():
    visit = Visit([Dial("a"), Dial("left", "nothing listens")], MODEL.manifest, status(*SPARED))
    assert diagnose(Observations(MACHINE, visit, True, standbys=frozenset(["left"]))) == []
    assert [finding.check for finding in diagnose(Observations(MACHINE, visit, True))] == ["unreachable"]


def commands(status):
    return [remedy.command for remedy in remedies(status)]


def test_remedies_are_whole_commands_that_another_models_loading_does_not_hide():
    paused = record("b", intent=Intent(paused=True), state_dir="/my peer")
    stranger = record("c", model="other", intent=Intent(claim=Claim(Blocks(0, 6))))
    gone = [record("d", 3, 6, wire=WIRE), record("old", 3, 6)]
    assert commands(status(record("a", 0, 3), paused, stranger, gone=gone)) == [
        "swarmctl resume --state-dir '/my peer'",
        "peerd",
        "peerd --blocks 3:6 --pair",
    ]


@pytest.mark.parametrize(
    ("name", "offered"), [("a b", True), ("--listen=0.0.0.0:1", False), ("a\x15b", False)]
)
def test_a_models_name_reaches_a_command_only_as_a_plain_word(name, offered):
    second = replace(status(record("a", 0, 3)), model=name, models=["first", name])
    assert commands(second) == ["peerd 'a b' --blocks 3:6 --pair"] * offered
