import codecs
import os
import pty
import signal

import pytest

from tests.product.harness import events_of, is_idle, read_until, rigged, started, swarmctl, wait_until

FIXED = ["--max-new-tokens=12", "--temperature=0", "--ignore-eos"]
ENDLESS = ["generate", "Once", "--max-new-tokens=2000", "--ignore-eos"]


@pytest.fixture(scope="module")
def here(tiny_pair):
    return ["--state-dir", tiny_pair.peers[0].state_dir]


@pytest.fixture(scope="module")
def two_lines(here):
    return events_of(swarmctl("generate", "café\nau lait", *FIXED, "--json", *here).stdout)


def closed_in_order(swarm):
    return [{"peer": peer.id, "confirmed": True} for peer in reversed(swarm.peers)]


def test_events_go_from_route_to_done_and_their_texts_join(tiny_pair, two_lines):
    route, progress, *tokens, done = two_lines
    head, tail = tiny_pair.peers
    assert [event["type"] for event in two_lines] == ["route", "progress", *["token"] * 12, "done"]
    assert [(leg["peer"], leg["start"], leg["end"]) for leg in route["legs"]] == [
        (head.id, 0, 3),
        (tail.id, 3, 6),
    ]
    assert progress["done"] == progress["total"] == done["prompt_tokens"]
    assert "".join(token["text"] for token in tokens) == done["text"]
    assert (done["finish_reason"], done["completion_tokens"]) == ("length", 12)
    assert done["closed"] == closed_in_order(tiny_pair)


def test_plain_output_is_only_the_answer_through_an_invite_pasted_with_quotes(tiny_pair, two_lines):
    result = swarmctl("generate", "café\nau lait", *FIXED, "--join", f' "{tiny_pair.invite}" \n')
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.removesuffix("\n") == two_lines[-1]["text"].removesuffix("\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_saved_by_windows_gives_the_same_answer(here, two_lines, encoding):
    result = swarmctl("generate", "-", *FIXED, "--json", *here, stdin="café\r\nau lait".encode(encoding))
    done = events_of(result.stdout)[-1]
    assert (done["text"], done["prompt_tokens"]) == (two_lines[-1]["text"], two_lines[-1]["prompt_tokens"])


def test_an_answer_is_shown_on_a_terminal_that_lacks_its_characters(here, two_lines):
    assert not two_lines[-1]["text"].isascii()
    result = swarmctl("generate", "café\nau lait", *FIXED, *here, environment={"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0
    assert "?" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "code", "named"),
    [
        (["Once", "--top-k=1.5"], 2, "invalid_request", "--top-k"),
        (["Once", "--temperature=nan"], 2, "invalid_request", "--temperature"),
        (["Once", "--temprature=1"], 2, "invalid_request", "--temperature"),
        (["Once", "--adapter=poet"], 2, "invalid_request", "poet"),
        ([""], 2, "invalid_request", "prompt"),
        ([], 2, "invalid_request", "PROMPT"),
        (["Once", "--max-new-tokens=5000"], 2, "too_long", "2048"),
        (["Once", "--timeout=0.000001"], 1, "deadline_exceeded", "timeout"),
    ],
)
def test_a_failure_is_the_last_event_with_its_exit_status(here, arguments, status, code, named):
    result = swarmctl("generate", *arguments, "--json", *here)
    error = events_of(result.stdout)[-1]
    assert (result.returncode, error["type"], error["code"]) == (status, "error", code)
    assert named in error["message"]


def test_a_mistyped_invite_is_one_line_that_does_not_repeat_it(tiny_pair):
    result = swarmctl("generate", "Once", "--join", tiny_pair.invite[:40] + tiny_pair.invite[41:])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "mistyped" in result.stderr and tiny_pair.invite[8:40] not in result.stderr


def test_without_a_peer_the_message_says_how_to_get_one():
    result = swarmctl("generate", "Once")
    assert result.returncode == 1
    assert "peerd --pair" in result.stderr and "--join" in result.stderr


def test_ctrl_c_ends_the_session_in_order(tiny_pair, here):
    with rigged(tiny_pair.peers[1], slow=0.05), started("swarmctl", *ENDLESS, "--json", *here) as client:
        read_until(client, "token")
        client.send_signal(signal.SIGINT)
        last = events_of(client.stdout.read())[-1]
        assert (client.wait(), client.stderr.read()) == (130, "")
    assert (last["code"], last["closed"]) == ("cancelled", closed_in_order(tiny_pair))
    assert is_idle(tiny_pair.peers[0])


def test_ctrl_c_held_down_still_gives_one_ending(tiny_pair, here):
    with rigged(tiny_pair.peers[1], slow=0.05), started("swarmctl", *ENDLESS, "--json", *here) as client:
        read_until(client, "token")
        while client.poll() is None:
            client.send_signal(signal.SIGINT)
        endings = [event for event in events_of(client.stdout.read()) if event["type"] != "token"]
        assert (client.wait(), client.stderr.read()) == (130, "")
    assert [(event["code"], event["closed"]) for event in endings] == [
        ("cancelled", closed_in_order(tiny_pair))
    ]


def test_a_reader_that_leaves_ends_the_session_quietly(tiny_pair, here):
    with rigged(tiny_pair.peers[1], slow=0.05), started("swarmctl", *ENDLESS, "--json", *here) as client:
        read_until(client, "token")
        client.stdout.close()
        assert (client.wait(), client.stderr.read()) == (1, "")
    assert is_idle(tiny_pair.peers[0])


def test_sessions_lists_a_request_and_cancel_ends_it(tiny_pair, here):
    with rigged(tiny_pair.peers[1], slow=0.1), started("swarmctl", *ENDLESS, "--json", *here) as client:
        session = read_until(client, "route")["session"]
        [listing] = events_of(swarmctl("sessions", "--json", *here).stdout)
        assert [each["id"] for each in listing["sessions"]] == [session]
        assert session in swarmctl("sessions", *here).stdout
        assert swarmctl("cancel", session[:8], *here).stdout == f"cancelled {session}\n"
        assert is_idle(tiny_pair.peers[0])
        last = events_of(client.stdout.read())[-1]
        assert (client.wait(), last["code"], last["closed"]) == (1, "cancelled", closed_in_order(tiny_pair))
    assert swarmctl("cancel", session, *here).returncode == 2


def test_chat_keeps_the_conversation_until_told_to_start_afresh(here):
    result = swarmctl("chat", *FIXED, "--json", *here, stdin=b"Hello\n\nAgain\n/new\nHello\n")
    first, second, third = (event for event in events_of(result.stdout) if event["type"] == "done")
    alone = events_of(swarmctl("generate", "--chat", "Hello", *FIXED, "--json", *here).stdout)[-1]
    assert result.returncode == 0
    assert first["text"] == third["text"] == alone["text"]
    assert second["prompt_tokens"] > first["prompt_tokens"] + 12


def test_at_a_terminal_ctrl_c_stops_only_the_answer_and_sigterm_ends_the_chat(tiny_pair, here):
    keyboard, terminal = pty.openpty()
    arguments = ["chat", "--max-new-tokens=1000", "--ignore-eos", "--json", *here]
    with rigged(tiny_pair.peers[1], slow=0.02), started("swarmctl", *arguments, stdin=terminal) as chat:
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            os.write(keyboard, b"Hello\n")
            read_until(chat, "token")
            chat.send_signal(number)
            assert read_until(chat, "error")["code"] == "cancelled"
        assert chat.wait(60) == 130
    os.close(keyboard)
    os.close(terminal)
    assert is_idle(tiny_pair.peers[0])


def test_chat_reads_questions_saved_by_windows(here):
    answers = [
        swarmctl("chat", *FIXED, *here, stdin=questions, environment={"PYTHONIOENCODING": "utf-8:strict"})
        for questions in ("café\n".encode(), codecs.BOM_UTF16_LE + "café\r\n".encode("utf-16-le"))
    ]
    assert answers[0].stdout == answers[1].stdout != ""


def test_logs_follow_a_session_across_peers_without_its_prompt_or_the_key(tiny_pair, here):
    route = events_of(swarmctl("generate", "xyzzy", "--stop=plugh", *FIXED, "--json", *here).stdout)[0]
    for peer in tiny_pair.peers:
        wait_until(lambda peer=peer: "leg closed" in peer.log.partition(route["session"])[2])
        lines = "\n".join(line for line in peer.log.splitlines() if route["session"] in line)
        assert "leg opened" in lines and "leg closed" in lines
        assert not any(secret in peer.log for secret in ("xyzzy", "plugh", peer.invite[:50]))


def test_a_stop_token_and_the_prompts_scores_have_flags(here, two_lines):
    flags = ["--stop-token-id", str(two_lines[2]["id"]), "--prompt-logprobs=1", "--json"]
    _, scores, *_, done = events_of(swarmctl("generate", "café\nau lait", *FIXED, *flags, *here).stdout)
    assert "".join(token["text"] for token in scores["tokens"]) == "café\nau lait"
    assert (done["finish_reason"], done["completion_tokens"], done["text"]) == ("stop", 1, "")
