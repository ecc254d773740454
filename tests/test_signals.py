import multiprocessing
import queue
import signal

import pytest

from lit_mm.runtime import signals


def test_the_first_signal_is_told_of_once_while_the_step_is_still_running():
    told = queue.SimpleQueue()
    with pytest.raises(signals.Stopped), signals.stopping_on_signals():
        signals.defer(told.put)
        signal.raise_signal(signal.SIGTERM)
        assert told.get(timeout=60) == signal.SIGTERM
        signal.raise_signal(signal.SIGUSR1)
        signals.give_notice(signal.SIGTERM)
        signals.stop_deferring()
    assert told.empty()


def test_a_signal_to_a_forked_worker_is_not_told_of():
    told = []
    with signals.stopping_on_signals():
        signals.defer(told.append)
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        worker.start()
        worker.join()
    assert worker.exitcode == 0 and told == []
