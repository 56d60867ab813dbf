"""Start the job of readings.py over HTTP. The answer has the instance id; the job runs on.

python examples/readings_server.py examples/data/readings 8000
curl -X POST localhost:8000/readings/2024-03
"""

import sys
from concurrent.futures import Future
from threading import Thread

from flask import Flask
from readings import load_month
from waitress import create_server

from etlmanage import AlreadyRunning

root, port = sys.argv[1:]
app = Flask(__name__)


def run(month, started):
    try:
        load_month(root, month, on_start=started.set_result)
    except Exception as error:
        if started.done():
            raise  # it is on the instance's record
        started.set_exception(error)


@app.post("/readings/<int(fixed_digits=4):year>-<int(fixed_digits=2):month>")
def start(year, month):
    started = Future()
    Thread(target=run, args=(f"{year}-{month:02}", started)).start()
    try:
        return {"instance_id": started.result()}, 202
    except AlreadyRunning as error:
        return {"error": str(error)}, 409


server = create_server(app, host="127.0.0.1", port=port)
print(f"Listening on http://127.0.0.1:{server.effective_port}", flush=True)
server.run()
