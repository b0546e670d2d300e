"""When a worker counts as hung, and when we give up on it."""

from llamasup.supervisor.rules.restarts import Restarts
from llamasup.supervisor.worker.health import HangDetector, ProbeResult


def test_a_model_that_dies_of_every_request_is_given_up_on():
    restarts = Restarts()
    delays = []
    for request in range(7):
        delays += [restarts.delay_after(1), restarts.delay_after(1)]
        restarts.blame(request)
    assert None not in delays[:10]
    assert delays[-1] is None


def test_a_long_life_clears_the_count():
    restarts = Restarts()
    assert [restarts.delay_after(1) for _ in range(4)] == [0, 0.5, 1, 2]
    assert restarts.delay_after(3600) == 0


def test_cpu_time_is_a_sign_of_life_only_where_the_beat_has_gaps_and_not_forever():
    def seconds_until_hung(probe, **settings):
        detector = HangDetector(10, **settings)
        return next(second for second in range(1, 9999) if detector.has_hung(probe, 1))

    assert seconds_until_hung(ProbeResult(computing=True), trust_cpu=False) == 10
    assert seconds_until_hung(ProbeResult(), trust_cpu=True) == 10
    assert seconds_until_hung(ProbeResult(computing=True), trust_cpu=True) == 3600
    assert seconds_until_hung(ProbeResult(loading=True), trust_cpu=False) == 600
