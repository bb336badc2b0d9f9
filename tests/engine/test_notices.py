import threading

from maxdeck.engine.notices import listening, notice, suppressed


def test_a_thread_that_suppresses_its_notices_loses_none_of_another_threads():
    heard = []
    with listening(heard.append):
        with suppressed():
            notice("scratch")
            other = threading.Thread(target=notice, args=["outage"])
            other.start()
            other.join()
        notice("after")
    assert heard == ["outage", "after"]
