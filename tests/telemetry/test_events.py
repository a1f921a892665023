import json
import math
from concurrent.futures import ThreadPoolExecutor

from raygnn.telemetry.events import EventLog
from tests.support.places import on_small_disk


def test_threads_write_whole_lines_of_valid_json(tmp_path):
    heard = []
    events = EventLog(heard.append)
    events.emit("early", val={"loss": math.nan})
    with (tmp_path / "events").open("wb") as file, ThreadPoolExecutor(8) as pool:
        events.write_to(file)
        list(pool.map(events.say, map(str, range(2000))))
    first, *lines = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert first["val"] == {"loss": None} and lines == heard[1:] and len(lines) == 2000


def test_a_notification_reaches_listeners_and_not_the_file(tmp_path):
    heard = []
    with (tmp_path / "events").open("wb") as file:
        (events := EventLog(heard.append)).write_to(file)
        events.notify("run_folder", path="a")
    assert heard[0]["path"] == "a" and not (tmp_path / "events").read_bytes()


def test_lines_wait_for_room_on_a_full_disk(tmp_path):
    code = """
import json, pathlib, sys
from raygnn.telemetry.events import EventLog
disk = pathlib.Path(sys.argv[1])
(disk / "ballast").write_bytes(bytes(200_000))
events = EventLog(lambda event: None)
events.write_to((disk / "events").open("wb"))
written = lambda: [json.loads(line)["n"] for line in (disk / "events").read_text().splitlines()]
for n in range(99):
    events.emit("step", n=n, padding="x" * 1000)
print(0 < len(written()) < 99)
(disk / "ballast").unlink()
events.emit("step", n=99)
print(written() == list(range(100)))
"""
    assert on_small_disk(code, tmp_path) == "True\nTrue\n"
