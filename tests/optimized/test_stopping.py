"""Stopping a running iterator, whose autotuner may sleep on for a minute."""

import os
import threading
import time

import tensorflow as tf

from tfspeed.internals.data import switchable
from tfspeed.internals.data.switchable import Switchable
from tfspeed.internals.idle_threads import are_all_idle


def test_a_stop_is_awaited_until_the_iterator_is_empty_and_no_longer(monkeypatch):
    iterator, stop, woken = (
        Switchable.adopt(iter(tf.data.Dataset.range(3).repeat())),
        Switchable.stop,
        threading.Event(),
    )
    ended = []

    def late_and_slow(self):
        time.sleep(0.05)
        stop(self)
        ended.append(woken.wait(20))

    monkeypatch.setattr(Switchable, "stop", late_and_slow)
    monkeypatch.setattr(switchable, "are_all_idle", lambda _: True)
    iterator.stop_working()
    assert (next(iterator, None), ended) == (None, [])
    woken.set()


def test_a_thread_that_waits_for_a_file_is_not_idle():
    out, into = os.pipe()
    thread = threading.Thread(target=os.read, args=(out, 1))
    thread.start()
    time.sleep(0.02)
    is_idle = are_all_idle(thread)
    os.close(into), thread.join(), os.close(out)
    assert not is_idle
