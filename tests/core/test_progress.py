import io
import logging

from workbench.core import progress


def test_a_logging_handler_with_a_closed_stream_does_not_stop_the_capture(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO())
    monkeypatch.setattr(logging.getLogger("another library"), "handlers", [logging.StreamHandler(stream)])
    stream.close()
    with progress.captured() as log:
        print("said by a runtime")
    assert log.getvalue() == "said by a runtime\n"
