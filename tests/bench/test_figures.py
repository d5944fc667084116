"""The arithmetic between raw timings and the printed figures."""

import socket
import time
from xml.etree import ElementTree

import pytest

from bench.proxy import HOST, delaying_proxy
from bench.report import Conditions
from bench.speed.chart import chart
from bench.speed.contenders import even_spans
from bench.speed.results import Results
from bench.streams import Prompts, Trace, joint_rate


def test_prompts_share_no_prefix_and_follow_the_seed():
    prompts = Prompts(1)
    assert len({prompts.cold(3)[0] for _ in range(2000)}) == 2000
    assert Prompts(1).cold(9) == Prompts(1).cold(9)


def test_rates_and_pauses_leave_out_the_prompt():
    trace = Trace(began=0, times=[5, 8, 8.5, 10])
    assert trace.decode_rate == 3 / 5
    assert trace.longest_pause(since=5) == 3
    assert trace.longest_pause(since=8) == 1.5
    assert joint_rate([Trace(times=[1, 2, 3]), Trace(times=[2, 3, 4])]) == 3 / 2


def test_ratios_pair_the_figures_of_a_round(capsys):
    results = Results({("decode", "exact"): [10, 20, 90], ("decode", "f16"): [10, 5, 75]})
    results.print()
    assert "| 1.20 | 1.00 to 4.00 | 1.3: MISSED |" in capsys.readouterr().out
    bars = ElementTree.fromstring(chart(results, ["a < b"])).findall("{*}rect")[1:]
    assert [float(bar.attrib["width"]) for bar in bars] == [420, 210]


def test_a_hop_is_the_added_time_for_each_added_peer():
    results = Results({("peers 1", "exact"): [100], ("peers 4", "exact"): [1 / 0.013]})
    assert results.hop_seconds("exact", 4) == pytest.approx([0.001])
    assert even_spans(30, 4) == ["0:7", "7:15", "15:22", "22:30"]


@pytest.mark.parametrize(("holds", "status"), [(True, 0), (False, 1)])
def test_a_failed_condition_fails_the_run(holds, status):
    conditions = Conditions()
    conditions.require(holds, "the tokens differ")
    with pytest.raises(SystemExit) as ended:
        conditions.exit()
    assert ended.value.code == status


def test_the_proxy_delays_and_narrows_both_directions():
    with (
        socket.create_server((HOST, 0)) as listener,
        delaying_proxy(listener.getsockname()[1], 0.1, rate=20) as proxy,
        socket.create_connection((HOST, proxy.port)) as near,
        listener.accept()[0] as far,
    ):
        for sender, receiver in [(near, far), (far, near)]:
            began = time.perf_counter()
            sender.sendall(b"x")
            assert receiver.recv(1) == b"x"
            assert time.perf_counter() - began >= 0.05 + 0.05
        near.close()
        assert far.recv(1) == b""
