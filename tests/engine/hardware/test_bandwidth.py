from peerd.engine.hardware import bandwidth


def test_the_best_of_the_first_starts_stands(monkeypatch):
    rates = iter([5.0, 9.0, 7.0, 20.0])
    monkeypatch.setattr(bandwidth, "_best_rate", lambda read: (read(), next(rates))[1])
    assert [bandwidth.bytes_per_second("cpu", 7) for _ in range(4)] == [5, 9, 9, 9]


def test_the_probe_for_gpus_also_runs_on_the_cpu():
    assert bandwidth.on_device("cpu") > 0
