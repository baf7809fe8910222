import signal

import pytest

from segrepro.training.interrupts import interrupts_deferred, stopping_on_signals


def test_a_deferred_signal_waits_until_it_is_let_in():
    reached = []
    with pytest.raises(KeyboardInterrupt), stopping_on_signals(), interrupts_deferred() as interruptible:
        signal.raise_signal(signal.SIGTERM)
        reached.append("deferred")
        with interruptible():
            reached.append("let in")
    assert reached == ["deferred"]


def test_the_echo_of_a_signal_does_not_interrupt_the_cleaning_up():
    before = signal.getsignal(signal.SIGTERM)
    with stopping_on_signals():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            pytest.fail("The echo raised too.")
    assert signal.getsignal(signal.SIGTERM) is before
