"""Stand-ins for an OpenLineage backend and a receiver of alerts, on the loopback address."""

import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attr
from openlineage.client import event_v2 as ol
from openlineage.client import facet_v2 as facets

TOKEN = "T0kenOfTheHook4711abcdef"


class Backend(ThreadingHTTPServer):
    """Keeps what it is sent in `bodies`. It answers with `status`, or never if that is None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.status, self.over = [], 201, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.over.set()
        self.shutdown()
        self.server_close()

    @property
    def events(self):
        return [checked(json.loads(body)) for body in self.bodies]

    def story(self):
        return [f"{one['job']['name']} {one['eventType']}" for one in self.events]

    def last(self, job):
        return [one for one in self.events if one["job"]["name"] == job][-1]


class Receiver(Backend):
    """A receiver of alerts."""

    def __init__(self):
        super().__init__()
        self.status, self.address = 200, f"json://127.0.0.1:{self.server_port}/{TOKEN}"

    @property
    def titles(self):
        return [json.loads(one)["title"] for one in self.bodies]

    @property
    def last(self):
        return json.loads(self.bodies[-1])["message"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if self.server.status is None:
            self.server.over.wait()
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


FACETS = {
    "parent": facets.parent_run.ParentRunFacet,
    "errorMessage": facets.error_message_run.ErrorMessageRunFacet,
    "tags": facets.tags_run.TagsRunFacet,
    "jobType": facets.job_type_job.JobTypeJobFacet,
    "inputStatistics": facets.input_statistics_input_dataset.InputStatisticsInputDatasetFacet,
    "outputStatistics": facets.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet,
}


def checked(event):
    """The client ships no JSON Schema. Its classes, made from that, refuse what does not fit."""
    parts = {"run": ol.Run(**event["run"]), "job": ol.Job(**event["job"])}
    parts["inputs"] = [ol.InputDataset(**one) for one in event["inputs"]]
    parts["outputs"] = [ol.OutputDataset(**one) for one in event["outputs"]]
    plain = {name: value for name, value in event.items() if name != "schemaURL"}
    rebuilt = ol.RunEvent(**{**plain, **parts, "eventType": ol.RunState(event["eventType"])})
    assert rebuilt.schemaURL == event["schemaURL"]
    assert datetime.fromisoformat(event["eventTime"]).tzinfo
    found = {**rebuilt.run.facets, **rebuilt.job.facets}
    for one in (*event["inputs"], *event["outputs"]):
        found.update(one.get("inputFacets", {}), **one.get("outputFacets", {}))
    for name, facet in found.items():
        assert facet["_producer"] and facet["_schemaURL"]
        if not name.startswith("etlmanage_"):
            made = FACETS[name](**{key: value for key, value in facet.items() if key[0] != "_"})
            assert attr.asdict(made)["_schemaURL"] == facet["_schemaURL"]
    return event
